import pytest
from pydantic import ValidationError

from recipec.server.fields import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody

WRONG = [None] * 1000


@pytest.mark.parametrize(
    ("kind", "given"),
    [
        (CompletionBody, {"prompt": [WRONG, *WRONG], "stop": WRONG, "stop_token_ids": WRONG}),
        (CompletionBody, {"prompt": "a", "logit_bias": dict.fromkeys(map(str, range(1000)))}),
        (ChatBody, {"messages": WRONG, "tools": WRONG}),
        (TokenizeBody, {"messages": WRONG}),
        (DetokenizeBody, {"tokens": WRONG}),
    ],
)
def test_checking_a_list_ends_at_its_first_wrong_item(kind, given):
    with pytest.raises(ValidationError) as caught:
        kind.model_validate(given)
    assert caught.value.error_count() < 10
