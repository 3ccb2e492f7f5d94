"""`relayq generate`: print a language model's text as it comes."""

import sys
from argparse import Namespace

from relayq.errors import RelayqError
from relayq.report import text
from relayq.runtime.generate import generate
from relayq.runtime.model import load

_SPACING = "\n\t\u00a0\u200c\u200d\u3000"


def run(args: Namespace) -> None:
    if not args.temperature and (args.top_k or args.top_p < 1 or args.seed is not None):
        raise RelayqError("--top-k, --top-p and --seed are for sampling. Add --temperature 0.7.")
    prompt = sys.stdin.read().removeprefix("\ufeff") if args.prompt == "-" else args.prompt
    model, encoder = load(args.module, args.threads), args.encoder and load(args.encoder, args.threads)
    options = {name: getattr(args, name) for name in ("temperature", "top_k", "top_p", "seed", "raw")}
    for piece in generate(model, prompt, args.max_tokens, encoder=encoder, **options):
        print(text.printable(piece, keep=_SPACING), end="", flush=True)
    print()
