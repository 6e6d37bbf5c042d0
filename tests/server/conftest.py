import pytest

from tests.server.harness import serving, tiny_bundle


@pytest.fixture(scope="session")
def text_bundle(tmp_path_factory):
    return tiny_bundle(tmp_path_factory.mktemp("text"), tokenizer=True)


@pytest.fixture(scope="session")
def smollm2_server(smollm2_bundle):
    with serving(smollm2_bundle, "--no-adaptive") as server:
        yield server


@pytest.fixture(scope="session")
def ids_bundle(tmp_path_factory):
    return tiny_bundle(tmp_path_factory.mktemp("ids"), tokenizer=False)
