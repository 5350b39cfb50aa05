from django.contrib.auth.decorators import login_required
from django.forms import modelform_factory
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.urls import path

from django_statekit.views import EventView

from .models import Purchase

PurchaseForm = modelform_factory(Purchase, fields=["title", "amount", "approvers"])


@login_required
def inbox(request: HttpRequest) -> HttpResponse:
    form = PurchaseForm(request.POST or None, instance=Purchase(author=request.user))
    if form.is_valid():
        form.save()
        return redirect("inbox")
    waiting = Purchase.objects.assigned_to(request.user).select_related("author")
    return render(request, "approvals/inbox.html", {"waiting": waiting, "form": form})


urlpatterns = [
    path("", inbox, name="inbox"),
    path("<pk>/<event>/", EventView.as_view(model=Purchase), name="purchase-form"),
]
