"""Small loopback servers that speak an engine's protocol, with any model behind them.

A stand-in takes `generate(prompt, settings) -> dict`, and `with serve(stand_in) as url` runs it.

`settings` holds what the engine would act on, its own defaults included, under the names of gencheck's Settings, and
`skip_special_tokens`. Temperature 0 is greedy and top_k 0 is off. `stop_token_ids` and `stop_tokens` always end the
reply; `ignore_eos` says that the model's own end tokens do not.

The result has `text` (without the token or string that ended it), `token_ids` (with it) and `finish_reason` (`stop` or
`length`). It may add `prompt_ids`, and `pieces`, the text as a stream would cut it.
"""
