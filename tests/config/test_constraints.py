from klaam_pipeline.config.constraints import advice_for


def test_advice_keeps_a_unions_order_whatever_was_asked_before():
    assert advice_for(str | dict) == "give one string, or a mapping of JSON values"
    assert advice_for(dict | str) == "give a mapping of JSON values, or one string"
