"""`python -m torture.ledger create|dump`: the database before and after a run."""

import json
import sys

import django
from django.core.management import call_command

from torture.history import ACCOUNTS, OPENING_BALANCE

if __name__ == "__main__":
    django.setup()
    from torture.models import Account, Transfer

    if sys.argv[1] == "create":
        call_command("migrate", run_syncdb=True, verbosity=0)
        Account.objects.bulk_create(Account(number=n, balance=OPENING_BALANCE) for n in ACCOUNTS)
    else:
        balances = [account.balance for account in Account.objects.order_by("number")]
        transfers = list(Transfer.objects.order_by("pk").values())
        json.dump({"balances": balances, "transfers": transfers}, sys.stdout)
