from importlib.util import find_spec

from django.contrib import admin
from django.contrib.auth.mixins import LoginRequiredMixin, PermissionRequiredMixin
from django.contrib.messages.views import SuccessMessageMixin
from django.urls import include, path

from django_statekit.admin import StateMachineAdminMixin
from django_statekit.views import EventView

from .models import Claim


class ClaimAdmin(StateMachineAdminMixin, admin.ModelAdmin):
    pass


class OwnEventView(LoginRequiredMixin, SuccessMessageMixin, EventView):
    slug_field = slug_url_kwarg = "title"
    success_url = "/done/{id}/"
    success_message = "Thank you."

    def get_queryset(self):
        return Claim.objects.filter(author=self.request.user)

    def get_initial(self):
        return {"amount": self.object.amount}


class GuardedView(PermissionRequiredMixin, EventView):
    permission_required = "people.delete_claim"


site = admin.AdminSite(name="bare")
site.register(Claim, ClaimAdmin)

urlpatterns = [
    path("bare/", site.urls),
    path("claims/<pk>/events/<event>/", EventView.as_view(model=Claim), name="claim-form"),
    path("own/<title>/<event>/", OwnEventView.as_view(), name="own-event"),
    path("guarded/<int:pk>/", GuardedView.as_view(model=Claim, event="close", field="state")),
]
if find_spec("rest_framework"):
    urlpatterns.append(path("api/", include("tests.people.api")))
