import re

import pytest

from tests.migrating.project import DOCS, block, new_project

SETTINGS = """
INSTALLED_APPS += ["django.contrib.auth", "django.contrib.contenttypes", "django.contrib.sessions"]
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
]
TEMPLATES = [{"BACKEND": "django.template.backends.django.DjangoTemplates", "APP_DIRS": True}]
ROOT_URLCONF, ALLOWED_HOSTS = "shop.urls", ["testserver"]
"""
STORY = """
import re, sys
from django.contrib.auth.models import User
from django.test import Client
ann, bob, client = User.objects.create(username="a"), User.objects.create(username="b"), Client()
Purchase.objects.create(amount=9, author=ann).approvers.add(ann, bob)
client.force_login(bob)
[link] = re.findall('href="(.*?)"', client.get("/inbox/").text)
print('name="payload-amount"' in client.get(link).text)
print(client.post(link, {"payload-amount": 7}).url, "<h2>" in client.get("/inbox/").text)
print(*Purchase.objects.values_list("state", "amount").get(), "django.contrib.admin" in sys.modules)
"""


@pytest.mark.django_db
def test_the_manuals_app_runs_without_the_admin(tmp_path):
    with new_project(tmp_path) as project:
        with (tmp_path / "project_settings.py").open("a") as settings:
            settings.write(SETTINGS)
        for name in ("shop/models.py", "shop/urls.py"):
            project.write(name, block("people.md", name))
        (tmp_path / "shop/templates/shop").mkdir(parents=True)
        inbox = re.search("```html\n(.*?)```", (DOCS / "people.md").read_text(), re.S)[1]
        project.write("shop/templates/shop/inbox.html", inbox)
        project.manage("makemigrations")
        project.manage("migrate")
        said = project.python(STORY)
    assert said.split() == ["True", "/inbox/", "False", "approved", "7", "False"]
