from rest_framework import routers, serializers, viewsets
from rest_framework.decorators import action
from rest_framework.response import Response

from django_locking.rest_framework import VersionedViewMixin
from tests.http.models import Note, Remark, Sheet


class NoteSerializer(serializers.ModelSerializer):
    remarks = serializers.PrimaryKeyRelatedField(many=True, read_only=True)

    class Meta:
        model = Note
        fields = "__all__"


class Plain(viewsets.ModelViewSet):
    queryset = Note.objects.all()
    serializer_class = NoteSerializer
    lookup_field = "slug"


class Notes(VersionedViewMixin, Plain):
    def check_object_permissions(self, request, note):
        self.after_read(note)

    def after_read(self, note):
        """Where tests let a rival in."""

    @action(detail=True, methods=["post"])
    def publish(self, request, slug):
        note = self.get_object()
        note.compare_and_set("text", expected="first", to="published")
        return Response({"data": self.get_serializer(note).data})


class Customised(viewsets.ModelViewSet, VersionedViewMixin):
    """Mixin last, hooks skip super() and save(), and the serializer invites a version."""

    lookup_field = "slug"

    class serializer_class(NoteSerializer):
        version = serializers.IntegerField(required=False)

    def get_object(self):
        note = Note.objects.get(slug=self.kwargs["slug"])
        Notes.after_read(self, note)
        return note

    def perform_update(self, serializer):
        Remark.objects.get_or_create(note=serializer.instance)
        Note.objects.filter(pk=serializer.instance.pk).update(**serializer.validated_data)
        serializer.instance.refresh_from_db()

    def destroy(self, request, slug):
        self.get_object()
        return super().destroy(request)


class Sheets(VersionedViewMixin, viewsets.ModelViewSet):
    queryset = Sheet.objects.all()

    class serializer_class(serializers.ModelSerializer):
        class Meta:
            model = Sheet
            fields = "__all__"


class Remarks(VersionedViewMixin, viewsets.ModelViewSet):
    queryset = Remark.objects.all()


router = routers.SimpleRouter()
router.register("notes", Notes)
router.register("plain", Plain, basename="plain")
router.register("customised", Customised, basename="customised")
router.register("sheets", Sheets)
router.register("remarks", Remarks)
urlpatterns = router.urls
