"""Holds the texts that a language model's folder is verified on."""

TEXTS = (
    "",
    "x",
    "  Spaces   lead and trail.  ",
    "Lines\nend\r\n\r\nin\t\tmany ways\n\n\n",
    "She'd say it's THEY'RE who've gone, wouldn't I'll?",
    "On 2031-07-04, 1234567 units at 3.50 each: 12½ or 4².",
    "for (i = 0; i < n; ++i) {\n    total_sum += items[i].Value;  // done?!\n}",
    "Ångström, œuvre, İstanbul, re\u0301sume\u0301 and Việt",
    "Καλημέρα, доброе утро, שלום, صباح الخير, शुभ प्रभात, สวัสดี",
    "早上好，世界。おはようございます。좋은 아침 \u1112\u1161\u11ab",  # noqa: RUF001
    "🚢 ⛴\ufe0f 👨\u200d🔧 𝔘𝔫𝔦 ▁ a▁b",  # noqa: RUF001
    "no\u00a0break\u3000wide \u2028line \x85next \x01\x02\x03 controls",
)

PROSE = """\
The harbour town wakes early. Before the sun is over the hills, the baker has opened her shutters, and the first \
boats are already coming back with the night's catch. Children walk to school along the sea wall, and stop to watch \
the cranes lift boxes from the deck of a ship that has come from the other side of the world.

A hundred years ago there was no road to the town, and everything that its people could not grow or make had to \
arrive by water. In winter the storms could close the harbour for weeks. Each family kept a store of flour, salt and \
lamp oil, and neighbours shared what they had when it ran low. The railway changed all that. It brought visitors in \
the summer, and it carried fresh fish to the city in less than a day.

Today most of the people work in shops, offices and hotels, but the weather is still the first thing that they talk \
about. Why does the wind turn in the afternoon? The land warms faster than the sea, so the air above it rises, and \
cooler air flows in from the water to take its place. At night the land cools first, and the breeze blows the other \
way. Sailors have known this for a long time, and they plan their day around it: they leave with the morning wind, \
and they come home with the evening one.
"""
