"""Model-written texts, and shortcuts for cleaning them."""

import json
import random
from dataclasses import replace

from mallam.config.data import CleanConfig
from mallam.config.load import validated
from mallam.dedup.cleaning.cleaner import Cleaner
from mallam.documents import from_rows

PROSE = {
    "ms": "Penduduk kampung itu berkumpul di balai raya selepas banjir surut. Pengerusi jawatankuasa berkata bantuan "
    "wang akan diagihkan pada hari Isnin kerana banyak rumah masih rosak.",
    "id": "Warga desa itu berkumpul di kantor kecamatan setelah banjir surut. Bupati mengatakan bahwa bantuan uang "
    "bisa dibagikan pada hari Senin karena banyak rumah masih rusak.",
    "en": "The villagers gathered at the hall after the flood went down. The chairman said that aid would be handed "
    "out on Monday because many of the houses were still damaged.",
    "ms-Arab": "ڤندودوق کامڤوڠ ايت برکومڤول دبالاي راي سلڤس بنجير سوروت. ڤڠروسي برکات بنتوان واڠ اکن دأݢيهکن ڤد هاري "
    "اثنين کران باڽق رومه يڠ ماسيه روسق دان ڤرا\u200cليهت بلوم سياڤ.",
    "ar": "اجتمع سكان القرية في القاعة بعد انحسار الفيضان. وقال رئيس اللجنة إن المساعدات ستوزع يوم الاثنين لأن كثيرا "
    "من البيوت التي تضررت لم تصلح حتى الآن.",
    "ta": "வெள்ளம் வடிந்த பிறகு கிராம மக்கள் பொது மண்டபத்தில் கூடினர். பல வீடுகள் சேதமடைந்துள்ளதால் திங்கட்கிழமை "
    "உதவித் தொகை வழங்கப்படும் என்று தலைவர் கூறினார்.",
    "zh": "洪水退去后，村民们聚集在礼堂里。委员会主席表示，由于许多房屋仍然受损，援助金将在星期一发放。",
    "th": "ชาวบ้านมารวมตัวกันที่ศาลาหลังจากน้ำลด ประธานกล่าวว่าจะแจกเงินช่วยเหลือในวันจันทร์เพราะบ้านหลายหลังยังเสียหายอยู่",
    "am": "ጎርፉ ከቀነሰ በኋላ የመንደሩ ነዋሪዎች በአዳራሹ ተሰበሰቡ። ብዙ ቤቶች ስለተጎዱ እርዳታው ሰኞ እንደሚከፋፈል ሊቀመንበሩ ተናግረዋል።",
    "yo": "Àwọn ará abúlé péjọ sí gbọ̀ngàn lẹ́yìn tí omíyalé ti fà. Alága sọ pé wọn yóò pín owó ìrànwọ́ ní ọjọ́ Ajé "
    "nítorí pé ọ̀pọ̀lọpọ̀ ilé ṣì bàjẹ́.",
}
CODE = '''import os


def sizes(folder):
    """Please log in first: 404 Not Found is raised otherwise."""
    found = {}
    for name in os.listdir(folder):
\t\tfound[name] = os.stat(name).st_size
    return found
'''
_WORDS = PROSE["ms"].lower().replace(".", "").split()


def article(seed, sentences=4):
    """Malay words in an order that no other seed gives."""
    rng = random.Random(seed)
    return " ".join(" ".join(rng.choices(_WORDS, k=12)).capitalize() + "." for _ in range(sentences))


def cleaned(documents, profile="prose", languages=(), functions=(), **settings):
    """Cleans texts or documents in memory, as one source."""
    rows = [{"text": each} if isinstance(each, str) else each for each in documents]
    table = from_rows({"id": str(number), "source": "test", **row} for number, row in enumerate(rows))
    cleaner = replace(Cleaner.of(validated(CleanConfig, settings), functions), profile=profile, languages=languages)
    return replace(cleaner, learnt=cleaner.learn([cleaner.sample(table)])).clean(table)


def texts(documents, **options):
    return cleaned(documents, **options).kept["text"].to_pylist()


def reasons(documents, **options):
    dropped = cleaned(documents, **options).dropped.to_pylist()
    return {int(row["id"]): row["reason"] for row in dropped}


def chat(*contents):
    roles = ("user", "assistant")
    messages = [{"role": roles[turn % 2], "content": content} for turn, content in enumerate(contents)]
    return {"text": "\n\n".join(contents), "messages": messages}


def write_rows(path, rows):
    rows = ({"text": row} if isinstance(row, str) else row for row in rows)
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
    return path


def read_rows(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]
