from django.apps import AppConfig


class LiveConfig(AppConfig):
    name = "django_statekit.live"
    label = "statekit_live"

    def ready(self) -> None:
        from django_statekit.signals import entry_recorded, post_transition

        from .notifications import notify

        post_transition.connect(notify)
        entry_recorded.connect(notify)
