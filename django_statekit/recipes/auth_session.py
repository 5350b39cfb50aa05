"""A signed-in session whose token is refreshed before it expires."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, SecretStr, model_validator

from django_statekit.charts.definition import Event, State, To
from django_statekit.charts.step import Refuse, Step
from django_statekit.machine import Machine

from ._options import duration
from ._requests import is_current, next_request, replies_to_latest
from ._secret_json import SecretJson, from_secret

_CENTURY = timedelta(days=36_500)

# Validates to nothing, so that credentials are stored nowhere.
Discarded = Annotated[Any, BeforeValidator(lambda payload: None)]


class Grant(BaseModel, hide_input_in_errors=True):
    """What a sign-in gave. Other keys are dropped, since any of them may be a token."""

    token: SecretStr | None = Field(
        None, validation_alias=AliasChoices("token", "access_token", "accessToken")
    )
    refresh_token: SecretStr | None = Field(
        None, validation_alias=AliasChoices("refresh_token", "refreshToken")
    )
    expires_in: float | None = Field(
        None,
        ge=-_CENTURY.total_seconds(),
        le=_CENTURY.total_seconds(),
        validation_alias=AliasChoices("expires_in", "expiresIn"),
    )
    expires_at: datetime | None = Field(
        None, validation_alias=AliasChoices("expires_at", "expiresAt")
    )
    user: SecretJson = None
    reply_to: int | None = None

    @model_validator(mode="before")
    @classmethod
    def _read_short_forms(cls, given: Any) -> Any:
        if isinstance(given, str | SecretStr):
            return {"token": given}
        if isinstance(given, dict) and isinstance(lifetime := given.get("expires_in"), timedelta):
            return {**given, "expires_in": lifetime.total_seconds()}
        return given

    def expiry(self, now: datetime) -> datetime | None:
        if self.expires_at:
            return self.expires_at.replace(tzinfo=self.expires_at.tzinfo or UTC)
        return None if self.expires_in is None else now + timedelta(seconds=self.expires_in)


@dataclass
class SessionContext:
    token: SecretStr | None = None
    refresh_token: SecretStr | None = None
    expires_at: datetime | None = None
    request_id: int = 0
    sealed_user: Any = None
    sealed_error: Any = None

    @property
    def user(self) -> Any:
        return from_secret(self.sealed_user)

    @property
    def error(self) -> Any:
        return from_secret(self.sealed_error)


def auth_session(*, margin: timedelta | float = 60, name: str = "auth_session") -> Machine:
    """Emits the output `refresh` when the token has `margin` left, or half of a shorter life."""
    ahead = duration("auth_session", "margin", margin)

    def refresh_time(step: Step) -> timedelta | None:
        if step.context.expires_at is None:
            return None
        left: timedelta = min(max(step.context.expires_at - step.now, timedelta(0)), _CENTURY)
        return left - min(ahead, left / 2)

    logout = To("unauthenticated", do=forget)
    replies = {
        "success": To("authenticated", guard=is_current, do=keep_grant),
        "failure": To("unauthenticated", guard=is_current_failure, do=[forget, keep_error]),
        "logout": logout,
    }
    restore = [
        To("authenticating", guard=has_no_token, do=forget),
        To("authenticated", guard=is_unexpired, do=[forget, keep_grant]),
        To("refreshing", guard=can_refresh, do=[forget, keep_grant]),
    ]
    return Machine(
        name,
        initial="unauthenticated",
        context=SessionContext,
        events={
            **dict.fromkeys(["login", "logout", "token_expired"], Event(payload=Discarded)),
            **dict.fromkeys(["success", "restore_session"], Event(payload=Grant)),
            "failure": Event(payload=SecretJson),
        },
        states={
            "unauthenticated": State(
                on={"login": To("authenticating", do=forget), "restore_session": restore}
            ),
            "authenticating": State(entry=next_request, on=replies),
            "authenticated": State(
                on={"token_expired": "refreshing", "logout": logout},
                after={refresh_time: "refreshing"},
            ),
            "refreshing": State(
                entry=[next_request, ask_for_refresh], on={**replies, "token_expired": To()}
            ),
        },
    )


def is_current_failure(step: Step) -> bool | Refuse:
    return replies_to_latest(step, from_secret(step.payload))


def has_no_token(step: Step) -> bool:
    return not (step.payload.token or step.payload.refresh_token)


def is_unexpired(step: Step) -> bool:
    expiry = step.payload.expiry(step.now)
    return bool(step.payload.token) and (expiry is None or expiry > step.now)


def can_refresh(step: Step) -> bool | Refuse:
    return bool(step.payload.refresh_token) or Refuse("The token has expired. Log in again.")


def keep_grant(step: Step) -> None:
    """A refresh may leave out what has not changed."""
    context, grant = step.context, step.payload
    context.token = grant.token or context.token
    context.refresh_token = grant.refresh_token or context.refresh_token
    context.sealed_user = grant.user or context.sealed_user
    context.expires_at = grant.expiry(step.now)


def keep_error(step: Step) -> None:
    step.context.sealed_error = step.payload


def forget(step: Step) -> None:
    # The count goes on, or a reply for one user could sign in the next.
    step.context = SessionContext(request_id=step.context.request_id)


def ask_for_refresh(step: Step) -> None:
    step.emit("refresh", {"reply_to": step.context.request_id})
