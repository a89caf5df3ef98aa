from django.db import models

from django_locking.models import VersionedModel


class Tally(models.Model):
    value = models.IntegerField(default=0)


class Page(VersionedModel):
    text = models.TextField(default="")
