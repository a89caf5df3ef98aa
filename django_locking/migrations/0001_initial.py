from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="SourceLock",
            fields=[
                ("digest", models.CharField(max_length=64, primary_key=True, serialize=False)),
                ("name", models.TextField()),
                ("revision", models.BigIntegerField()),
                ("fence", models.BigIntegerField()),
                ("since", models.BigIntegerField()),
                ("expires", models.BigIntegerField()),
                ("crowd_expires", models.BigIntegerField()),
                ("token", models.CharField(max_length=32)),
                ("terms", models.TextField()),
                ("crowd", models.TextField()),
            ],
            options={
                "verbose_name": "held lock",
                "verbose_name_plural": "held locks",
                "db_table": "source_lock",
                "permissions": [("force_release_sourcelock", "Can force release held lock")],
                "default_permissions": ("view",),
            },
        ),
        migrations.CreateModel(
            name="SourceLockFence",
            fields=[
                ("digest", models.CharField(max_length=64, primary_key=True, serialize=False)),
                ("fence", models.BigIntegerField()),
                ("token", models.CharField(max_length=32)),
                ("since", models.BigIntegerField()),
            ],
            options={
                "db_table": "source_lock_fence",
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="SourceLockWaiter",
            fields=[
                ("token", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("digest", models.CharField(max_length=64)),
                ("since", models.BigIntegerField()),
                ("expires", models.BigIntegerField()),
                ("shared", models.SmallIntegerField()),
                ("terms", models.TextField()),
            ],
            options={
                "db_table": "source_lock_waiter",
                "default_permissions": (),
                "indexes": [
                    models.Index(fields=["digest", "since"], name="source_lock_waiter_queue")
                ],
            },
        ),
    ]
