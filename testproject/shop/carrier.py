"""Stands for a parcel carrier's slow API, which allows each customer two calls at a time."""

import time

from django.utils import timezone

from testproject.shop.models import Shipment

CALLS_AT_ONCE = 2


def book_pickup(order_id: int) -> Shipment:
    asked = timezone.now()
    time.sleep(0.03)
    return Shipment.objects.create(order_id=order_id, asked=asked, answered=timezone.now())
