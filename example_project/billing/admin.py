from django.contrib import admin

from django_statekit.admin import StateMachineAdminMixin

from .models import Subscription


@admin.register(Subscription)
class SubscriptionAdmin(StateMachineAdminMixin, admin.ModelAdmin):
    list_display = ["customer", "zone", "trial_ends_at"]
