from django.conf import settings

# These need their own settings and plugin, since the libraries patch Django for good.
collect_ignore_glob = [] if hasattr(settings, "QUERY_CACHE") else ["test_*.py"]
