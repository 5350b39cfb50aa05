from django.contrib import admin
from django.urls import include, path
from drf_spectacular.views import SpectacularAPIView
from rest_framework.routers import DefaultRouter

from billing.webhooks import gateway_webhook
from shop.api import OrderViewSet, ShipmentViewSet
from shop.webhooks import bank_webhook

from .views import home

router = DefaultRouter()
router.include_format_suffixes = False
router.register("orders", OrderViewSet)
router.register("shipments", ShipmentViewSet)

urlpatterns = [
    path("", home),
    path("admin/", admin.site.urls),
    path("api/", include(router.urls)),
    path("api/schema/", SpectacularAPIView.as_view(), name="schema"),
    path("purchases/", include("approvals.urls")),
    path("webhooks/bank/", bank_webhook, name="bank-webhook"),
    path("webhooks/gateway/", gateway_webhook, name="gateway-webhook"),
]
