from django_locking.testing.contract.processes import Child, context, race

__all__ = ["Child", "context", "race"]
