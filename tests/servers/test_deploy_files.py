"""No engine or cluster is needed: the files are read by their own tools."""

import subprocess

import pytest
import yaml

from deploy import start_jaeger
from tests.support import ROOT

pytestmark = pytest.mark.servers
DEPLOY = ROOT / "deploy"


def output(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def test_compose_mounts_the_tested_configurations_and_binds_to_localhost():
    compose = ["docker-compose", "-f", DEPLOY / "compose.yaml", "--profile", "collector", "config"]
    services = yaml.safe_load(output(*compose))["services"]
    assert services["jaeger"]["image"] == f"jaegertracing/jaeger:{start_jaeger.VERSION}"
    for name in ("jaeger", "collector", "prometheus"):
        mount = services[name]["volumes"][0]
        assert mount["source"] == str(DEPLOY / name / "config.yaml")
        assert mount["target"] == services[name]["command"][-1]
        assert {port["host_ip"] for port in services[name]["ports"]} == {"127.0.0.1"}


def test_kustomize_mounts_the_tested_configurations_and_names_the_pod():
    items = list(yaml.safe_load_all(output("kubectl", "kustomize", DEPLOY)))
    by_name = {(item["kind"], item["metadata"]["name"]): item for item in items}
    for name in ("jaeger", "collector", "prometheus"):
        volume = by_name["Deployment", name]["spec"]["template"]["spec"]["volumes"][0]
        mounted = by_name["ConfigMap", volume["configMap"]["name"]]["data"]["config.yaml"]
        assert mounted == (DEPLOY / name / "config.yaml").read_text()
    job = by_name["Job", "training"]["spec"]["template"]["spec"]["containers"][0]
    assert any("k8s.node.name=$(NODE_NAME)" in each.get("value", "") for each in job["env"])
