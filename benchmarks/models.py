"""Each shape of table twice: with a version, and as plain Django has it."""

from django.db import models

from django_locking.models import VersionedModel


class Narrow(models.Model):
    name = models.CharField(max_length=40, default="name")
    count = models.IntegerField(default=0)

    class Meta:
        abstract = True


class Broad(Narrow):
    class Meta:
        abstract = True


for number in range(19):
    Broad.add_to_class(f"text{number}", models.CharField(max_length=40, default="text"))
    Broad.add_to_class(f"number{number}", models.IntegerField(default=number))
    Broad.add_to_class(f"price{number}", models.DecimalField(None, None, 10, 2, default=number))


class Plain(Narrow):
    pass


class Versioned(Narrow, VersionedModel):
    pass


class PlainBroad(Broad):
    pass


class VersionedBroad(Broad, VersionedModel):
    pass


class PlainParent(Narrow):
    pass


class VersionedParent(Narrow, VersionedModel):
    pass


class PlainChild(PlainParent):
    extra = models.IntegerField(default=0)


class VersionedChild(VersionedParent):
    extra = models.IntegerField(default=0)
