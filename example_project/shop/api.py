from rest_framework import mixins, serializers, viewsets

from django_statekit.rest import MachineField, StateMachineViewSetMixin

from .models import Order, Shipment


class OrderSerializer(serializers.ModelSerializer):
    machine = MachineField()
    items = serializers.IntegerField(min_value=0, max_value=1000, default=1)
    total = serializers.DecimalField(max_digits=12, decimal_places=2, read_only=True)

    class Meta:
        model = Order
        fields = ["id", "customer", "items", "total", "tracking", "machine"]


class ShipmentSerializer(serializers.ModelSerializer):
    machine = MachineField()

    class Meta:
        model = Shipment
        fields = ["id", "order", "contents", "machine"]


class OrderViewSet(
    StateMachineViewSetMixin, mixins.CreateModelMixin, viewsets.ReadOnlyModelViewSet
):
    queryset = Order.objects.order_by("pk")
    serializer_class = OrderSerializer


class ShipmentViewSet(StateMachineViewSetMixin, viewsets.ReadOnlyModelViewSet):
    queryset = Shipment.objects.order_by("pk")
    serializer_class = ShipmentSerializer
