from django.apps import AppConfig


class LiveConfig(AppConfig):
    name = "django_statekit.live"
    label = "statekit_live"

    def ready(self) -> None:
        from django_statekit.signals import compensation_recorded, post_transition

        from .notifications import notify

        post_transition.connect(notify)
        compensation_recorded.connect(notify)
