"""IN.jsonl mallam|rustbpe|gigatoken SIZE PATTERN [TEXTS.json]: learns a vocabulary. Prints JSON."""

import json
import sys
import time

source, trainer, size, pattern = sys.argv[1:5]
with open(source, "rb") as lines:
    texts = [json.loads(line)["text"] for line in lines]
result = {}
if trainer == "mallam":
    from mallam.tokenizer.bpe import train_byte_level

    started = time.process_time()
    train_byte_level(texts, int(size))
elif trainer == "rustbpe":
    import rustbpe

    started = time.process_time()
    rustbpe.Tokenizer().train_from_iterator(iter(texts), int(size), pattern=pattern)
else:
    import gigatoken

    # It takes no pattern. No vocabulary can give fewer tokens than its own pattern gives pieces.
    with open(sys.argv[5], "rb") as file:
        result["tamil_pieces"] = sum(len(list(gigatoken.pretokenizer(t.encode()))) for t in json.load(file)["Tamil"])
    content, started = "\0".join(texts).encode(), time.process_time()
    gigatoken.train_bpe(content, int(size), [], separator=b"\0")
print(json.dumps({"seconds": time.process_time() - started, **result}))
