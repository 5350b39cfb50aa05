"""What `makemigrations` and `migrate` do about charts."""
