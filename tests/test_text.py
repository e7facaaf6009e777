import pytest

from swarm_node.text import printable


@pytest.mark.parametrize(
    "name",
    [
        "\U0001f469\u200d\U0001f4bb",  # a woman at a laptop
        "\U0001f3f3\ufe0f\u200d\U0001f308",  # a rainbow flag
        "\U0001f3f4\U000e0067\U000e0062\U000e0073\U000e0063\U000e0074\U000e007f",  # Scotland's flag
        "\U0001fae9",  # an emoji of 2024
        "\u0639\u0644\u06cc\u200c\u0631\u0636\u0627",  # Alireza, in Persian
        "\u5c71\u7530\u3000\u592a\u90ce",  # with an ideographic space
    ],
)
def test_names_keep_their_spelling(name):
    assert printable(name) == name


@pytest.mark.parametrize("character", "\x00\x1b\x7f\x85\x9b\r\n\t\u200b\u2028\u2029\u202e\u2066\ufeff\ud800", ids=ascii)
def test_what_a_terminal_would_act_on_or_hide_is_escaped(character):
    assert printable(f"é{character}é") == f"é{ascii(character)[1:-1]}é"


def test_a_joiner_that_joins_nothing_is_shown():
    assert printable("\u200dada\u200c") == r"\u200dada\u200c"
