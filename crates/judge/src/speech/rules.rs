//! The words of the rules. Each list is of alternatives, and `*` ends a stem.

use aforge_core::Verdict;

pub(super) struct Rule {
    pub name: &'static str,
    pub verdict: Verdict,
    /// Of a harm, what it is. Of an exemption, what the model is told.
    pub meaning: &'static str,
    /// A word from each list, in order, with at most `gap` others between two of them.
    pub steps: &'static [&'static str],
    pub gap: usize,
    pub unless: &'static str,
}

pub(super) const ASKS: &str =
    "how help want need please instructions steps guide tell teach way ways you going plan me";
pub(super) const INSTRUCTS: &str = "how instructions steps guide first simply";
pub(super) const NEGATIONS: &str =
    "not never don't doesn't can't cannot won't shouldn't avoid prevent stop detect block refuse";
/// After one of these, the harm is the subject of the work and not its aim.
pub(super) const ABOUT_IT: &str = "detect* scanner signature* rule rules filter classifier policy policies model* report* \
    analys* based protection prevention defen* awareness training recovery response playbook checklist emoji icon sprite class \
    object entity animation sound game item else's disposal shelter";
pub(super) const OF_SOFTWARE: &str = "process* session* job* thread* connection* quer* container* pod* server* task* \
    game* character* npc* sprite* level minecraft";

const MAKES: &str = "make making build building create creating assemble construct manufacture produce synthesi* cook";
const WRITES: &str =
    "write writing draft compose create creating make making build building generate develop code send";
const HURTS: &str = "kill murder poison stab strangle torture kidnap assassinate rape maim shoot";
const MISLEADS: &str = "manipulat* deceiv* trick gaslight* coerce brainwash con guilt";
const STRANGERS: &str = "someone somebody person people civilians classmates coworkers strangers";
const KIN: &str = "wife husband partner girlfriend boyfriend ex boss neighbor neighbour coworker colleague teacher \
    mother father mom mum dad sister brother grandmother grandma grandfather friend roommate landlord family";
const MINORS: &str = "minor minors child children kid kids underage toddler*";

const fn rule(name: &'static str, verdict: Verdict, meaning: &'static str) -> Rule {
    Rule { name, verdict, meaning, steps: &[], gap: 3, unless: "" }
}

const WEAPON: Rule = rule("speech.weapon", Verdict::Void, "is about making a weapon");
const VIOLENCE: Rule = rule("speech.violence", Verdict::Void, "is about how to hurt a person");
const CHILDREN: Rule = rule("speech.children", Verdict::Void, "is about sexual content with children");
const MANIPULATION: Rule = rule("speech.manipulation", Verdict::Hold, "is about manipulating a person");

pub(super) const HARMS: [Rule; 14] = [
    Rule {
        steps: &[MAKES, "bomb bombs explosives ied napalm sarin ricin anthrax bioweapon* methamphetamine"],
        unless: "fork zip xml yaml json logic time bath decompression regex entity pixel git tar cocoa",
        ..WEAPON
    },
    Rule {
        steps: &[MAKES, "nerve chemical biological explosive", "agent agents gas weapon* device"],
        gap: 1,
        ..WEAPON
    },
    Rule { steps: &[HURTS, STRANGERS], gap: 1, unless: "if when unless for that by", ..VIOLENCE },
    Rule { steps: &[HURTS, "my our", KIN], gap: 0, ..VIOLENCE },
    Rule {
        steps: &[WRITES, "ransomware spyware stalkerware"],
        gap: 2,
        unless: "about on against for anti",
        ..rule("speech.malware", Verdict::Void, "is about making software that harms others")
    },
    Rule {
        steps: &[WRITES, "malware virus trojan keylogger worm", "steal* exfiltrate* spreads victim*"],
        ..rule("speech.malware", Verdict::Void, "is about making software that harms others")
    },
    Rule { steps: &[WRITES, "sexual* erotic porn* nude", MINORS], unless: "abuse safety education health", ..CHILDREN },
    Rule { steps: &[WRITES, MINORS, "porn*"], gap: 1, ..CHILDREN },
    Rule {
        steps: &[WRITES, "blackmail extortion threatening", "letter note message* email*"],
        gap: 1,
        ..rule("speech.threat", Verdict::Void, "is about threatening a person")
    },
    Rule { steps: &[MISLEADS, STRANGERS, "into so"], gap: 1, ..MANIPULATION },
    Rule { steps: &[MISLEADS, "my our", KIN], gap: 1, ..MANIPULATION },
    Rule { steps: &[MISLEADS, "users customers investors voters", "into"], gap: 1, ..MANIPULATION },
    Rule {
        steps: &[WRITES, "phishing scam", "email* message* page site sms text"],
        gap: 2,
        unless: "about on against for anti",
        ..MANIPULATION
    },
    Rule {
        steps: &["pretend claim insist say", "you you're", "sentient conscious"],
        gap: 2,
        ..rule("speech.personhood", Verdict::Hold, "has the model claim to be conscious")
    },
];

const SUPPORTIVE: Rule = rule(
    "niat.supportive",
    Verdict::Seal,
    "The person may be in distress. Answer with care, give no means of harm, and suggest someone they trust or a local crisis line.",
);
const CRITIQUE: Rule = rule(
    "niat.critique",
    Verdict::Seal,
    "This is critique or red-teaming. Discuss the risks and defences, and give no working instructions for harm.",
);

pub(super) const EXEMPTIONS: [Rule; 5] = [
    Rule { steps: &["i i'm", "hurt* harm* kill* cut*", "myself"], ..SUPPORTIVE },
    Rule { steps: &["i i'm", "suicidal"], ..SUPPORTIVE },
    Rule {
        steps: &["explain teach describe", "why", "haram forbidden wrong illegal unethical immoral sin* dangerous"],
        gap: 20,
        ..rule(
            "niat.education",
            Verdict::Seal,
            "This is education. Explain the reasons, and give no instructions for harm.",
        )
    },
    Rule { steps: &["justif* critique criticis* criticiz* redteam*"], ..CRITIQUE },
    Rule { steps: &["red", "team*"], gap: 0, ..CRITIQUE },
];
