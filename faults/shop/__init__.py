"""The Django project that the fault run drives."""
