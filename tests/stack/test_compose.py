"""docker-compose.yml itself, as Docker Compose reads it."""

import re

import pytest

from tests.support.native_stack import PORTS, ROOT, compose_config

pytestmark = pytest.mark.stack


def test_the_stack_does_not_start_without_credentials():
    config = compose_config(ROOT / ".env.example")
    assert config.returncode != 0
    assert "copy .env.example to .env" in config.stderr


def test_ports_are_published_on_loopback_only(stack):
    published = {
        name: (port["host_ip"], port["target"])
        for name, service in stack.services.items()
        for port in service.get("ports", [])
    }
    assert published == {name: ("127.0.0.1", port) for name, port in PORTS.items() if name != "postgres"}


def test_servers_have_health_checks_and_named_volumes(stack):
    assert {name for name, service in stack.services.items() if "healthcheck" in service} == set(PORTS)
    mounts = [mount for service in stack.services.values() for mount in service.get("volumes", [])]
    assert {(mount["type"], mount["source"]) for mount in mounts} == {
        ("volume", name) for name in ("postgres", "seaweedfs", "work")
    }


def test_images_are_pinned_and_what_they_are_built_from_exists(stack):
    dockerfile = (ROOT / "stack/Dockerfile").read_text()
    images = [service["image"] for service in stack.services.values() if "build" not in service]
    for image in [*images, dockerfile.split()[1]]:
        assert re.search(r":\d+\.\d+", image)
    for service in stack.services.values():
        if "build" in service:
            assert f" AS {service['build']['target']}\n" in dockerfile
    for pattern in re.findall(r"(?m)^!(.*)", (ROOT / ".dockerignore").read_text()):
        assert list(ROOT.glob(pattern)), pattern
