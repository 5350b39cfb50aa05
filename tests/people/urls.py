from importlib.util import find_spec

from django.contrib import admin
from django.urls import include, path

from django_statekit.admin import StateMachineAdminMixin

from .models import Claim


class ClaimAdmin(StateMachineAdminMixin, admin.ModelAdmin):
    pass


site = admin.AdminSite(name="bare")
site.register(Claim, ClaimAdmin)

urlpatterns = [
    path("bare/", site.urls),
]
if find_spec("rest_framework"):
    urlpatterns.append(path("api/", include("tests.people.api")))
