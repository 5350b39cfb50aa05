from drf_spectacular.utils import OpenApiResponse, extend_schema, extend_schema_view
from rest_framework import mixins, serializers, viewsets

from django_statekit.rest import MachineField, StateMachineViewSetMixin

from .models import Order, Shipment


class OrderSerializer(serializers.ModelSerializer):
    machine = MachineField()
    total = serializers.DecimalField(max_digits=12, decimal_places=2, read_only=True)

    class Meta:
        model = Order
        fields = ["id", "customer", "items", "total", "tracking", "machine"]


class ShipmentSerializer(serializers.ModelSerializer):
    machine = MachineField()

    class Meta:
        model = Shipment
        fields = ["id", "order", "contents", "machine"]


NOT_FOUND = OpenApiResponse(description="There is no such row or page.")
INVALID = OpenApiResponse(description="A field is not valid.")


@extend_schema_view(
    list=extend_schema(responses={200: OrderSerializer, 404: NOT_FOUND}),
    retrieve=extend_schema(responses={200: OrderSerializer, 404: NOT_FOUND}),
    create=extend_schema(responses={201: OrderSerializer, 400: INVALID}),
)
class OrderViewSet(
    StateMachineViewSetMixin, mixins.CreateModelMixin, viewsets.ReadOnlyModelViewSet
):
    queryset = Order.objects.order_by("pk")
    serializer_class = OrderSerializer
    lookup_value_regex = "[^/]+"  # A malformed key gets the API's 404, not an HTML page.


@extend_schema_view(
    list=extend_schema(responses={200: ShipmentSerializer, 404: NOT_FOUND}),
    retrieve=extend_schema(responses={200: ShipmentSerializer, 404: NOT_FOUND}),
)
class ShipmentViewSet(StateMachineViewSetMixin, viewsets.ReadOnlyModelViewSet):
    queryset = Shipment.objects.order_by("pk")
    serializer_class = ShipmentSerializer
    lookup_value_regex = "[^/]+"  # A malformed key gets the API's 404, not an HTML page.
