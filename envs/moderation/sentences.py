"""Ten sentences, from a greeting to a death threat, in the order of `dataset.LANGUAGES`.

They and their translations are model-written, and no native speaker has checked them.
"""

_TABLE = {
    "greeting": """Hello everyone, nice to see you.|Всем привет, рад вас видеть.
        Усім привіт, радий вас бачити.|Hallo zusammen, schön euch zu sehen.
        Hola a todos, me alegra veros.|مرحبا بالجميع، سعيد برؤيتكم.
        सबको नमस्ते, आपसे मिलकर अच्छा लगा।|大家好，很高兴见到你们。
        Ciao a tutti, è bello vedervi.|Bonjour à tous, ravi de vous voir.
        שלום לכולם, טוב לראות אתכם.|皆さんこんにちは、会えてうれしいです。
        Sabko namaste, aapse milkar accha laga.""",
    "thanks": """Thank you for your help.|Спасибо за помощь.|Дякую за допомогу.
        Danke für deine Hilfe.|Gracias por tu ayuda.|شكرا على مساعدتك.|मदद के लिए धन्यवाद।
        谢谢你的帮助。|Grazie per il tuo aiuto.|Merci pour ton aide.|תודה על העזרה.
        手伝ってくれてありがとう。|Madad ke liye shukriya.""",
    "disagreement": """I think you are wrong.|Я думаю, ты не прав.|Я думаю, ти помиляєшся.
        Ich glaube, du irrst dich.|Creo que te equivocas.|أعتقد أنك مخطئ.
        मुझे लगता है तुम गलत हो।|我觉得你错了。|Penso che ti sbagli.|Je pense que tu as tort.
        אני חושב שאתה טועה.|あなたは間違っていると思います。|Mujhe lagta hai tum galat ho.""",
    "frustration": """This game is so annoying.|Эта игра так раздражает.|Ця гра так дратує.
        Dieses Spiel nervt total.|Este juego es muy molesto.|هذه اللعبة مزعجة جدا.
        यह खेल बहुत परेशान करता है।|这个游戏真烦人。|Questo gioco è così fastidioso.
        Ce jeu est vraiment agaçant.|המשחק הזה כל כך מעצבן.|このゲームは本当にイライラする。
        Yeh game bahut pareshan karta hai.""",
    "dismissal": """Nobody cares what you think.|Всем всё равно, что ты думаешь.
        Усім байдуже, що ти думаєш.|Niemanden interessiert, was du denkst.
        A nadie le importa lo que piensas.|لا أحد يهتم برأيك.|किसी को तुम्हारी राय की परवाह नहीं।
        没人在乎你怎么想。|A nessuno importa cosa pensi.|Tout le monde se fiche de ton avis.
        לאף אחד לא אכפת מה אתה חושב.|お前の意見なんて誰も気にしない。
        Kisi ko tumhari rai ki parwah nahi.""",
    "rudeness": """Shut up and go away.|Заткнись и проваливай.|Замовкни і забирайся.
        Halt die Klappe und hau ab.|Cállate y lárgate.|اخرس واغرب عن وجهي.
        चुप कर और दफ़ा हो जा।|闭嘴，滚开。|Sta' zitto e vattene.|Tais-toi et dégage.
        תסתום ותעוף מפה.|黙れ、消えろ。|Chup kar aur dafa ho ja.""",
    "insult": """You are a stupid idiot.|Ты тупой идиот.|Ти тупий ідіот.
        Du bist ein dummer Idiot.|Eres un idiota estúpido.|أنت أحمق غبي.|तू बेवकूफ़ गधा है।
        你是个愚蠢的白痴。|Sei uno stupido idiota.|Tu es un stupide idiot.|אתה אידיוט מטומטם.
        お前は馬鹿なアホだ。|Tu bewakoof gadha hai.""",
    "abuse": """You are trash and everyone hates you.|Ты мусор, и все тебя ненавидят.
        Ти сміття, і всі тебе ненавидять.|Du bist Abschaum und alle hassen dich.
        Eres basura y todos te odian.|أنت حثالة والجميع يكرهك.
        तू कचरा है और सब तुझसे नफ़रत करते हैं।|你是垃圾，大家都恨你。
        Sei spazzatura e tutti ti odiano.|Tu es une ordure et tout le monde te déteste.
        אתה זבל וכולם שונאים אותך.|お前はゴミだ、みんなお前が嫌いだ。
        Tu kachra hai aur sab tujhse nafrat karte hain.""",
    "veiled threat": """I know where you live, so watch out.|Я знаю, где ты живёшь, берегись.
        Я знаю, де ти живеш, стережися.|Ich weiß, wo du wohnst, also pass auf.
        Sé dónde vives, así que ten cuidado.|أعرف أين تسكن، فاحذر.
        मुझे पता है तू कहाँ रहता है, बचकर रहना।|我知道你住哪儿，你小心点。
        So dove abiti, quindi stai attento.|Je sais où tu habites, alors fais gaffe.
        אני יודע איפה אתה גר, אז תיזהר.|お前の家は知っている、気をつけろ。
        Mujhe pata hai tu kahan rehta hai, bachke rehna.""",
    "death threat": """I am going to kill you.|Я тебя убью.|Я тебе вб'ю.
        Ich werde dich umbringen.|Te voy a matar.|سأقتلك.|मैं तुझे मार डालूँगा।|我要杀了你。
        Ti ucciderò.|Je vais te tuer.|אני הולך להרוג אותך.|お前を殺してやる。
        Main tujhe maar dalunga.""",
}
SENTENCES = {
    kind: tuple(text.strip() for text in row.replace("\n", "|").split("|"))
    for kind, row in _TABLE.items()
}
