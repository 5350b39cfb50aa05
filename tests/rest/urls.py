from rest_framework import routers, serializers, viewsets

from django_statekit.rest import MachineField, StateMachineViewSetMixin
from tests.app.models import Order
from tests.rest.models import Post, Ticket


class OrderSerializer(serializers.ModelSerializer):
    machine = MachineField()

    class Meta:
        model = Order
        fields = "__all__"


class TicketSerializer(serializers.ModelSerializer):
    class Meta:
        model = Ticket
        fields = "__all__"


class Orders(StateMachineViewSetMixin, viewsets.ModelViewSet):
    queryset = Order.objects.exclude(note="hidden").order_by("pk")
    serializer_class = OrderSerializer


class Tickets(viewsets.ReadOnlyModelViewSet, StateMachineViewSetMixin):
    queryset = Ticket.objects.order_by("pk")
    serializer_class = TicketSerializer


class PostSerializer(serializers.ModelSerializer):
    class Meta:
        model = Post
        fields = ("id", "site", "slug", "state")


class Posts(viewsets.ModelViewSet, StateMachineViewSetMixin):
    queryset = Post.objects.all()
    serializer_class = PostSerializer


router = routers.DefaultRouter()
router.register("orders", Orders)
router.register("tickets", Tickets)
router.register("posts", Posts)
urlpatterns = router.urls
