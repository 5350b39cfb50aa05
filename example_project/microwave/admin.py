from django.contrib import admin

from django_statekit.admin import StateMachineAdminMixin

from .models import Microwave


@admin.register(Microwave)
class MicrowaveAdmin(StateMachineAdminMixin, admin.ModelAdmin):
    pass
