"""The gin-configured experiments behind the commands."""
