"""Made-up text in ten languages, for the demo and for benchmarks run without a corpus."""

import random

from tokenpace.standin.tokens import count_text

SENTENCES = {
    "en": (
        "The morning ferry left late because of thick fog.",
        "A new library will open beside the station next spring.",
        "Farmers expect a good harvest after a week of rain.",
        "Nobody knows who repaired the old clock.",
    ),
    "de": (
        "Die Fähre legte wegen dichten Nebels verspätet ab.",
        "Neben dem Bahnhof öffnet im Frühling eine Stadtbibliothek.",
        "Nach einer Regenwoche erwarten die Bauern eine gute Ernte.",
        "Niemand weiß, wer die alte Turmuhr repariert hat.",
    ),
    "es": (
        "El barco de la mañana salió tarde por la niebla.",
        "En primavera abrirá una biblioteca junto a la estación.",
        "Los agricultores esperan una buena cosecha tras la lluvia.",
        "Nadie sabe quién arregló el viejo reloj.",
    ),
    "ru": (
        "Утренний паром задержался из-за густого тумана.",
        "Весной рядом с вокзалом откроется новая библиотека.",
        "После недели дождей фермеры ждут хорошего урожая.",
        "Никто не знает, кто починил старые часы.",
    ),
    "ar": (
        "تأخرت عبارة الصباح بسبب الضباب الكثيف.",
        "ستفتح مكتبة جديدة بجانب المحطة في الربيع.",
        "يتوقع المزارعون حصادا جيدا بعد أسبوع من المطر.",
        "لا أحد يعرف من أصلح الساعة القديمة.",
    ),
    "hi": (
        "घने कोहरे के कारण सुबह की नाव देर से चली।",
        "वसंत में स्टेशन के पास नया पुस्तकालय खुलेगा।",
        "बारिश के बाद किसानों को अच्छी फसल की उम्मीद है।",
        "कोई नहीं जानता कि पुरानी घड़ी किसने ठीक की।",
    ),
    "th": (
        "เรือข้ามฟากตอนเช้าออกช้าเพราะหมอกหนา",
        "ห้องสมุดแห่งใหม่จะเปิดข้างสถานีในปีหน้า",
        "ชาวนาหวังว่าจะได้ผลผลิตดีหลังฝนตกทั้งสัปดาห์",
        "ไม่มีใครรู้ว่าใครซ่อมนาฬิกาเรือนเก่า",
    ),
    "zh": (
        "早班渡轮因为大雾推迟了出发。",
        "明年春天，车站旁边将开一家新图书馆。",
        "下了一周的雨，农民们期待着好收成。",
        "没有人知道是谁修好了那座旧钟。",
    ),
    "ja": (
        "朝のフェリーは濃い霧のため遅れて出発した。",
        "来年の春、駅の隣に新しい図書館ができる。",
        "一週間の雨のあと、農家は豊作を期待している。",
        "古い時計を誰が直したのかは誰も知らない。",
    ),
    "ko": (
        "아침 여객선은 짙은 안개 때문에 늦게 출발했다.",
        "내년 봄에 역 옆에 새 도서관이 문을 연다.",
        "일주일 동안 비가 내려 농부들은 풍년을 기대한다.",
        "낡은 시계를 누가 고쳤는지 아무도 모른다.",
    ),
}
LANGUAGES = tuple(SENTENCES)
_SIZED = {language: [(text, count_text(text)) for text in texts] for language, texts in SENTENCES.items()}


def sample_text(rng: random.Random, language: str, tokens: int) -> str:
    """Whole sentences that the stand-in counts as about `tokens`."""
    sentences = []
    while tokens > 0:
        sentence, size = rng.choice(_SIZED[language])
        sentences.append(sentence)
        tokens -= size
    return " ".join(sentences)


def sample_size(rng: random.Random) -> tuple[int, int]:
    """Input and output tokens like those of chat traffic: most calls small, a few ten times larger."""
    input_tokens = min(max(round(rng.lognormvariate(6.7, 0.8)), 20), 12_000)
    return input_tokens, min(round(rng.lognormvariate(4.8, 0.6) + input_tokens * 0.03), 2000)
