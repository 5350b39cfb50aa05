from django.contrib import admin
from django.http import HttpRequest

from django_statekit.admin import StateMachineAdminMixin

from .models import Task


@admin.register(Task)
class TaskAdmin(StateMachineAdminMixin, admin.ModelAdmin):
    def get_readonly_fields(self, request: HttpRequest, obj: Task | None = None) -> list[str]:
        return ["id"] if obj else []
