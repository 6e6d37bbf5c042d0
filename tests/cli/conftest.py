from tests.server.conftest import ids_bundle, text_bundle

__all__ = ["ids_bundle", "text_bundle"]
