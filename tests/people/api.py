from rest_framework import permissions, routers, serializers, viewsets

from django_statekit.rest import MachineField, StateMachineViewSetMixin

from .models import Claim


class ClaimSerializer(serializers.ModelSerializer):
    machine = MachineField()

    class Meta:
        model = Claim
        fields = ["id", "machine"]


class Claims(StateMachineViewSetMixin, viewsets.ReadOnlyModelViewSet):
    queryset = Claim.objects.all()
    serializer_class = ClaimSerializer
    permission_classes = [permissions.DjangoModelPermissions]


router = routers.SimpleRouter()
router.register("claims", Claims)
urlpatterns = router.urls
