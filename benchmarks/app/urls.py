from django.contrib import admin
from django.urls import path
from rest_framework import pagination, routers, serializers, viewsets

from django_statekit.admin import StateMachineAdminMixin
from django_statekit.rest import StateMachineViewSetMixin

from .models import Order


@admin.register(Order)
class OrderAdmin(StateMachineAdminMixin, admin.ModelAdmin):
    pass


class OrderSerializer(serializers.ModelSerializer):
    class Meta:
        model = Order
        fields = ["id", "customer", "state"]


class Pages(pagination.CursorPagination):
    ordering = "id"
    page_size = 100


class OrderViewSet(StateMachineViewSetMixin, viewsets.ReadOnlyModelViewSet):
    queryset = Order.objects.all()
    serializer_class = OrderSerializer
    pagination_class = Pages


router = routers.SimpleRouter()
router.register("orders", OrderViewSet)
urlpatterns = [path("admin/", admin.site.urls), *router.urls]
