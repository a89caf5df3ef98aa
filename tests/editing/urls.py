from django.contrib import admin
from django.contrib.auth.admin import UserAdmin
from django.contrib.auth.models import Group, User
from django.contrib.contenttypes.admin import GenericTabularInline
from django.urls import path

from django_locking.admin import (
    VersionedAdmin,
    VersionedAdminMixin,
    VersionedStackedInline,
    VersionedTabularInline,
)
from django_locking.forms import VersionedUpdateView
from tests.editing.admin import plain_site
from tests.editing.models import Bundle, Label, Member, Note, Product, Remark, Variant


class VariantInline(VersionedTabularInline):
    model = Variant
    extra = 1


class NoteInline(admin.StackedInline):
    model = Note
    extra = 0


class ProductAdmin(VersionedAdmin):
    fieldsets = [
        (None, {"fields": ["name", "description", ("price", "on_sale"), "brand", "tags"]}),
        ("Details", {"fields": ["size", "launch", "specs", "manual"]}),
    ]
    inlines = [VariantInline, NoteInline]
    list_display = ["__str__", "price", "on_sale", "version"]
    list_editable = ["price", "on_sale"]
    ordering = ["price", "pk"]
    save_as = True

    def get_form(self, request, obj=None, **kwargs):
        form = super().get_form(request, obj, **kwargs)
        for name in form.base_fields.keys() & {"brand", "tags"}:
            form.base_fields[name].queryset = Label.objects.filter(secret=False)
        return form


class StackedVariantInline(VersionedStackedInline):
    model = Variant
    extra = 0


class PlainProductAdmin(admin.ModelAdmin):
    fields = ["name", "version"]
    inlines = [StackedVariantInline]


class RemarkInline(GenericTabularInline):
    model = Remark
    extra = 1


class BundleAdmin(VersionedAdmin):
    fields = ["name", "price", "pieces", "supplier_code", "version"]
    readonly_fields = ["supplier_code", "version"]
    inlines = [RemarkInline]
    list_display = ["__str__", "pieces"]
    list_editable = ["pieces"]
    save_as = True


class MembershipInline(admin.TabularInline):
    model = User.groups.through
    raw_id_fields = ["user"]
    extra = 1


class VersionedUserAdmin(VersionedAdminMixin, UserAdmin):
    pass


site = admin.AdminSite(name="admin")
site.register(User, VersionedUserAdmin)
site.register(Group, VersionedAdmin, inlines=[MembershipInline], fields=["name"])
site.register(Product, ProductAdmin)
site.register(Variant, VersionedAdmin)
site.register(Bundle, BundleAdmin)
site.register(Member, VersionedUserAdmin)
plain_site.register(Product, PlainProductAdmin)
plain_site.register(Bundle, fields=["name", "version"], inlines=[RemarkInline])

update_view = VersionedUpdateView.as_view(
    model=Product, fields=["name", "price"], success_url="/", template_name="editing/form.html"
)

urlpatterns = [
    path("admin/", site.urls),
    path("plain/", plain_site.urls),
    path("product/<int:pk>/", update_view),
]
