"""Chat moderation: allow, warn, delete, time out or ban, one message at a time."""
