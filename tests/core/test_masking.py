import shlex

import pytest

from conformance._core.masking import mask_secrets, without_secrets

SECRET = "s3cr3tV4lue"
NAMES = """hf-token hub_token token HF_TOKEN hubToken use_auth_token wandb-key
api-key apikey api_keys openai.api_key key password db_passwd db-pass secret
client-secret aws_secret_access_key aws-access-key-id credentials auth token2
push_to_hub_token slacktoken text-api-key"""


@pytest.mark.parametrize(
    "line",
    [
        *(f"--{name}{between}X" for between in " =" for name in NAMES.split()),
        "-token X",
        "--password -X",
        "a.b.api_key=X",
        "++logger.wandb.key=X",
        "HF_TOKEN=X",
        "--env=HF_TOKEN=X",
        "--opts WANDB.API_KEY X",
        "--set lr=1,token=X,steps=2",
        "--data https://me:X@example.com:8080/a@b",
        "--data=git+https://X@example.com/a",
        "db=postgresql://me:X@example.com/db",
        "'https://example.com/a?x=1&x-amz-signature=X&y=2'",
        "--against 'train.py --hf-token X --lr 1'",
        "'--against=train.py --hf-token=X --lr 1'",
        """--against 'train.py --run "eval.py --password X"'""",
        """--config '{"lr": 1, "hub": {"api_key": "X"}}'""",
        "'+hub={token:X,private:true}'",
    ],
)
def test_a_secret_is_masked_and_the_rest_is_kept(line):
    words = ["train.py", *shlex.split(line.replace("X", SECRET)), "--steps", "3"]
    masked = mask_secrets(words)

    def bare(words):
        return " ".join(words).translate(dict.fromkeys(map(ord, "'\"")))

    assert bare(masked) == bare(words).replace(f"-{SECRET}", "***").replace(SECRET, "***")
    assert mask_secrets(masked) == masked
    said = f"401: {' '.join(words)}"
    assert SECRET not in without_secrets(said, words)


@pytest.mark.parametrize(
    "line",
    [
        "--max-tokens 512 --tokenizer gpt2 --tokenizer_name gpt2 --max_new_tokens=5",
        "--pad-token [PAD] --eos_token=</s> --pad_token_id 0 --tokens-per-batch 9",
        "--label-key label --num_key_value_heads 2 model.key_dim=8 --keyword x --monkey y",
        "--token-file ~/.token --api-key-env KEY --author me --two-pass 1",
        "--use-auth-token --lr 0.1 --use_auth_token True --token -v",
        "--data https://example.com:8080/a@b --repo ssh://git@example.com/a",
        "-k 'token or key' --against 'train.py  --max-tokens 512' token x",
        '--note "it\'s a key"',
    ],
)
def test_what_only_looks_like_a_secret_is_kept(line):
    assert mask_secrets(shlex.split(line)) == shlex.split(line)
    assert without_secrets(line, shlex.split(line)) == line


@pytest.mark.parametrize(
    ("words", "text", "expected"),
    [
        (["--hf-token", SECRET], f"bad token '{SECRET}'", "bad token '***'"),
        (["--against", f"t.py --key={SECRET}"], f"a{SECRET}b", "a***b"),
        (["--against", f"t.py --key {SECRET} 'open"], SECRET, "***"),
        ([f"HF_TOKEN={SECRET} python t.py"], SECRET, "***"),
        (["--header", f"Authorization: Bearer {SECRET}"], SECRET, "***"),
        (["--password=two words"], "no user with two words", "no user with ***"),
        (["--password", "back\\slash"], repr("back\\slash"), "'***'"),
        (["https://me:p%40ssword@example.com"], "p@ssword is wrong", "*** is wrong"),
        (["https://me:p@ssword@example.com"], "p@ssword is wrong", "*** is wrong"),
        (["https://me:pass/word@example.com"], "pass/word is wrong", "*** is wrong"),
        (["--password", "ward"], "ward, forward", "***, forward"),
        (["--password", "1"], "step 1 of --password 1", "step 1 of --password ***"),
    ],
)
def test_free_text_loses_the_secrets_and_nothing_else(words, text, expected):
    assert without_secrets(text, words) == expected
