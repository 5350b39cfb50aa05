from django.core.asgi import get_asgi_application

get_asgi_application()

from channels.auth import AuthMiddlewareStack  # noqa: E402
from channels.routing import URLRouter  # noqa: E402
from django.urls import path  # noqa: E402

from django_statekit.live import StateConsumer  # noqa: E402
from tests.live.models import Parcel  # noqa: E402


def route(prefix, **options):
    # Too slow a poll to hide a lost notification.
    options = {"queryset": Parcel.objects.filter(hidden=False), "poll_interval": 600, **options}
    return path(f"{prefix}/<pk>/", StateConsumer.as_asgi(**options))


routes = URLRouter(
    [
        route("plain"),
        route("sharing", outputs=["progress"], payloads=["scan"]),
        route("polling", poll_interval=0.05),
    ]
)
application = AuthMiddlewareStack(routes)
