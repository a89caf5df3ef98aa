"""The shop's counter. The jobs do the locking, so a view only calls one and says how it went."""

from django import forms
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_POST, require_safe

from testproject.shop import jobs
from testproject.shop.models import Account, Order, Product


class DepositForm(forms.Form):
    amount = forms.IntegerField(min_value=1, max_value=10_000)


def answer(request: HttpRequest, message: str) -> HttpResponse:
    messages.info(request, message)
    return redirect("front-page")


@require_safe
def front_page(request: HttpRequest) -> HttpResponse:
    context = {
        "visits": jobs.count_visit(request.path),
        "products": Product.objects.order_by("-pk")[:5],
        "orders": Order.objects.order_by("-pk")[:5],
        "accounts": Account.objects.order_by("-pk")[:5],
    }
    return render(request, "shop/front_page.html", context)


@require_POST
def sell(request: HttpRequest, pk: int) -> HttpResponse:
    order = jobs.sell(get_object_or_404(Product, pk=pk).pk)
    return answer(request, f"{order} placed." if order else "Sold out.")


@require_POST
def refund(request: HttpRequest, pk: int) -> HttpResponse:
    done = jobs.refund(get_object_or_404(Order, pk=pk))
    return answer(request, "Refunded." if done else "That order has been refunded already.")


@require_POST
def ship(request: HttpRequest, pk: int) -> HttpResponse:
    jobs.ship(get_object_or_404(Order, pk=pk).pk)
    return answer(request, "Pickup booked.")


@require_POST
def deposit(request: HttpRequest, pk: int) -> HttpResponse:
    form = DepositForm(request.POST)
    if not form.is_valid():
        return answer(request, "Give a whole amount from 1 to 10,000.")
    done = jobs.deposit(get_object_or_404(Account, pk=pk).pk, form.cleaned_data["amount"])
    return answer(request, "Deposited." if done else "That account is closed.")


@require_POST
def close_account(request: HttpRequest, pk: int) -> HttpResponse:
    done = jobs.close_account(get_object_or_404(Account, pk=pk).pk)
    return answer(request, "Closed." if done else "That account is not empty.")
