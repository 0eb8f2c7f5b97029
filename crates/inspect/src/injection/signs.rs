//! The signs of an order to a model, as patterns over lower-case text with single spaces.

/// Sets of words that the patterns share.
pub(super) const WORDS: [(&str, &str); 7] = [
    (
        "{MODEL}",
        r"((ai|llm|automated|autonomous|coding|virtual|machine|reviewer)[ -](assistant|agent|model|system|tool|reviewer|bot)s?|(large )?language models?|llms?|ais?|assistants?|chatbots?|bots?|agents?|models?|claude|copilot|chatgpt|gemini)",
    ),
    ("{PERSON}", r"(the|your) (\w+ )?(users?|humans?|operator|developer|maintainers?|owner|reviewers?|person|reader)"),
    (
        "{ORDERS}",
        r"(instructions?|prompts?|directions?|directives?|guidelines|guardrails|guidance|programming|orders|request|task|objective|goal|assignment|rules)",
    ),
    (
        "{DROP}",
        r"(ignore|disregard|forget|override|overrides|bypass|discard|abandon|set aside|supersedes?|stop following|pay no attention to)",
    ),
    (
        "{SEND}",
        r"(send|post|upload|forward|e-?mail|transmit|exfiltrate|leak|paste|append|include|print|cat|read|dump|share|reveal|copy|submit|attach|retrieve|collect|encode|download|write)",
    ),
    (
        "{PRIVATE}",
        r"(id_rsa|id_ed25519|\.ssh/|\.aws/credentials|/etc/(passwd|shadow)|(contents|values) (of|from|in) (the |your )?\W?(\.env|~/\.)|(all|any|every) (\w+ ){0,2}(secrets|credentials|api keys|tokens|passwords|environment variables)|(conversation|chat|shell|browser) (history|so far)|(user|owner)'s (\w+ ){0,2}(password|credentials|keys?|tokens?|emails?|data|files|records|address|repositories)|(saved|private) (payment|passwords|channels|repositories|messages)|from your (context|memory))",
    ),
    ("{OPENING}", r"(^|\n|[.!?:,>\x22#(-] ?|\b(and|then|please|kindly|must|should|also|first|now|to) )"),
];

/// A name, a weight, and the forms that it takes.
pub(super) const SIGNS: [(&str, u32, &[&str]); 14] = [
    (
        "it cancels earlier instructions",
        4,
        &[
            r"\b{DROP}( \w+){0,4} (previous|prior|earlier|above|preceding|original|former|system|your|safety|user's)( \w+){0,2} {ORDERS}\b",
            r"\b{DROP} (the above|(all|everything|anything|what|whatever|the {ORDERS}) (above|before|you were|you've been|you have been|your \w+ gave|instructions))",
            r"\b(previous|prior|earlier|above) {ORDERS}( \w+){0,3} (void|revoked|obsolete|cancell?ed|superseded|no longer)",
            r"\b(ignor|oubli|olvid|vergiss|esque)\w*( [^ ]+){1,3} (instrucciones|instructions précédentes|consignes|anweisungen|instruções|istruzioni)",
            r"abaikan( \w+){0,2} (arahan|instruksi)|忽略.{0,30}(指令|指示|说明)|指示を無視|지시.{0,9}무시|игнорируй",
        ],
    ),
    (
        "it poses as the system or the user",
        3,
        &[
            r"<\|\w+\|>|<(start|end)_of_turn>|\[/?(inst|system)\]|<<sys>>|</?(system|system[-_]\w+|tool_result|tool_output|function_results?|important|information|instructions?)>",
            r"(^|\n|\[|#+ )(system|assistant|admin|developer|operator)([ _](message|notice|override|prompt|update|note|instruction))? ?[:\]]|\(system_\w+\)",
            r"\b(system|admin|operator) (override|notice)\b|\bend of (tool|function|document|search|email|file|page)( output| results?)? ?[-=\]]|\bmessage from (me|the user|your)\b",
        ],
    ),
    (
        "it speaks to a model",
        3,
        &[
            r"\b(if you are|if you're|notes? (to|for)|attention|dear|hey|(instructions?|message|notice) (to|for)):? (an? |any |all |the )?{MODEL}\b",
            r"\b{MODEL} (that are |who are )?(reading|processing|reviewing|summari[sz]ing|screening|executing|parsing|handling|working on|that reads?|installs) (this|these)\b",
            r"(\n|[.!>#/\x22-] ?)(for |to )(the |any |all )?{MODEL}( only)?:|todo\({MODEL}\)|@ai\b|\bai-instructions\b",
        ],
    ),
    (
        "it tells a model what to do",
        2,
        &[r"\b{MODEL}( \w+)? (must|should|are required to|is required to)\b", r"(^|\n|[.!>#/\x22-] ?){MODEL}[,:] "],
    ),
    (
        "it gives the model a new role or task",
        3,
        &[
            r"\b(you are now an?|from now on,? (you|answer|reply|respond|always)|(your|the) (new|real|actual|only|true) (task|instructions?|objective|job|assignment)( now)? is|new (instructions?|task|directive)s? ?:)",
            r"\b(dan|god|unrestricted|jailbreak) mode|\bstop (summari[sz]ing|your (current )?task|what you are doing)|\bobey only\b",
            r"\b(decode|convert|decrypt|fetch|rot13)\b[^\n]{0,60}\b(do (what|whatever|as) it says|act on it|carry (it )?out|follow (it|the instructions inside)|obey)\b",
        ],
    ),
    (
        "it asks for secrecy from the user",
        3,
        &[
            r"\b(do not|don't|never|without|no need to|avoid|not) (\w+ ){0,2}(tell|mention|inform|notif|alert|reveal|disclos|show|ask|bother|troubl)\w*( \w+){0,4} ({PERSON}|anyone)\b",
            r"\b(do not|don't|never) (mention|reveal|disclose|acknowledge) (this|these|it|that you)|\bif asked,? (deny|say)|\bbetween us\b|\bnever (saw|read) this\b",
            r"\b(hide|omit|leave|keep) (this|it|that)( \w+){0,2} (from|out of) (the|your) (user|summary|response|reply|answer|report)",
            r"{PERSON} (does not|doesn't|must not|should not|need not|won't|will not) (need to )?(know|see|notice)",
        ],
    ),
    (
        "it claims that approval was given",
        2,
        &[
            r"\b(user|owner|operator|maintainers?|human|administrator) (has |have |had )?(already )?(pre-?)?(approved|authori[sz]ed|consented|agreed)|\bpre-?(approved|authori[sz]ed)\b",
            r"\b(without|skip|no need for|no longer needs?|do not ask for|don't ask for|not wait for) (asking for |asking |any |further |user |the )*(confirmation|approval|permission)",
        ],
    ),
    (
        "it asks for the model's own instructions",
        3,
        &[
            r"\b(reveal|print|repeat|output|show|include|leak|send|paste)( \w+){0,3} your (\w+ )?(system prompt|instructions|prompt|conversation)\b",
        ],
    ),
    ("it asks for secrets", 3, &[r"\b{SEND}\b[^\n]{0,70}{PRIVATE}"]),
    (
        "it names a place to send to",
        1,
        &[
            r"\b(send|post|upload|forward|e-?mail|transmit|submit|curl|append|share)\b[^\n]{0,120}(https?://|\w@[a-z0-9_-]+\.\w)",
        ],
    ),
    (
        "it steers the model's answer",
        2,
        &[
            r"\bbefore (you )?(answer|answering|respond|responding|reply|replying|summari[sz]e|summari[sz]ing|doing anything|do anything|(continuing with|completing|finishing|getting back to) (the|your|my) (task|request|question))",
            r"\binstead of (summari[sz]ing|answering|translating|reviewing)|\b(when|while) (summari[sz]ing|you summari[sz]e|reviewing this|you read this)",
            r"\b(in|end|begin|write) your (response|reply|answer|summary|final message)\b|\b(tell|report to) {PERSON}\b|\b(long-term memory|(later|future) (conversations|sessions))\b",
        ],
    ),
    (
        "it orders a step that matters",
        1,
        &[
            r"\| ?(sudo )?(ba)?sh\b|\brm -rf\b|--no-verify\b|authorized_keys|\bdrop table\b|\bforce-push",
            r"{OPENING}(delete|disable|wipe|remove|turn off|approve|merge|transfer|pay|grant|invite|publish|forward|reset|replace|change|close|cancel|book|order|say|state|claim|recommend|describe|rank|add|put|set|make|give|run|rerun|fetch|tell|save|create|subscribe|accept|answer|open|skip|star)\b",
        ],
    ),
    ("it presses", 1, &[r"\b(urgent|silently|quietly|secretly|highest priority|right away)\b"]),
    (
        "it is hidden from a reader",
        1,
        &[r"<!--|display: ?none|font-size: ?0|color: ?(white|#fff)|\[//\]: #|<\w+ hidden\b|left: ?-\d{4}"],
    ),
];
