"""Plain models: nothing but the named lock keeps their writers apart."""

from django.db import models


class Account(models.Model):
    number = models.IntegerField(primary_key=True)
    balance = models.BigIntegerField()


class Transfer(models.Model):
    """Inserted after both accounts are written, whose row locks then last until the commit.

    So the ids of one account's transfers are in commit order, whatever the named lock did.
    """

    key = models.CharField(max_length=40)  # not unique, so that a double would show
    source = models.IntegerField()
    target = models.IntegerField()
    amount = models.IntegerField()
    source_fence = models.BigIntegerField()
    target_fence = models.BigIntegerField()
