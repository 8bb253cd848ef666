"""The dashboard. Only `server`, `api` and `guard` need the web packages."""
