"""File systems, caches, seeding and process settings."""
