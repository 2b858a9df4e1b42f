"""IN.jsonl mallam|rustbpe|gigatoken PATTERN [TEXTS.json]: learns 32,000 tokens from texts in memory. Prints JSON."""

import json
import sys
import time

VOCAB_SIZE = 32_000

source, trainer, pattern = sys.argv[1:4]
with open(source, "rb") as lines:
    texts = [json.loads(line)["text"] for line in lines]
result = {}
if trainer == "mallam":
    from mallam.tokenizer.bpe import train_byte_level

    started = time.process_time()
    train_byte_level(texts, VOCAB_SIZE)
elif trainer == "rustbpe":
    import rustbpe

    started = time.process_time()
    rustbpe.Tokenizer().train_from_iterator(iter(texts), VOCAB_SIZE, pattern=pattern)
else:
    import gigatoken

    # It takes no pattern. No vocabulary can give fewer tokens than its own pattern gives pieces.
    with open(sys.argv[4], "rb") as file:
        result["tamil_pieces"] = sum(len(list(gigatoken.pretokenizer(t.encode()))) for t in json.load(file)["Tamil"])
    content, started = "\0".join(texts).encode(), time.process_time()
    gigatoken.train_bpe(content, VOCAB_SIZE, [], separator=b"\0")
print(json.dumps({"seconds": time.process_time() - started, **result}))
