"""What a form carries between requests: the version that the editor saw, and no values."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from time import time

from django.conf import settings
from django.core import signing
from django.db.models import Model
from django.utils.crypto import salted_hmac

from django_locking.forms.values import Canonical


@dataclass
class State:
    """`digests` tell whether a value is still the one that was shown. They take the secret key
    to compute, so nobody can test a guess against them.
    """

    pk: str
    version: int | None
    opened: float = field(default_factory=time)
    digests: dict[str, Canonical] = field(default_factory=dict)

    @classmethod
    def load(cls, model: type[Model], signed: object) -> State | None:
        """None for anything that sign() did not make for this model."""
        try:
            return cls(**signing.loads(str(signed), salt=_salt(model)))
        except signing.BadSignature:
            return None

    def sign(self, model: type[Model]) -> str:
        return signing.dumps(asdict(self), salt=_salt(model), compress=True)

    def digest(self, name: str, value: Canonical) -> Canonical:
        if isinstance(value, list):
            return sorted(str(self.digest(name, member)) for member in value)
        salt = f"django_locking.digest:{self.pk}:{self.opened}:{name}"
        return salted_hmac(salt, ascii(value), algorithm="sha256").hexdigest()[:16]

    def showed(self, name: str, value: Canonical) -> bool:
        return self.digests.get(name) == self.digest(name, value)

    def showed_member(self, name: str, member: str) -> bool:
        return self.digest(name, member) in self.digests[name]

    @property
    def opened_at(self) -> datetime:
        return datetime.fromtimestamp(self.opened, UTC if settings.USE_TZ else None)


def _salt(model: type[Model]) -> str:
    return f"django_locking.state:{model._meta.label}"
