"""Words too common to tell messages apart, as `normalise` spells them."""

_ENGLISH = """
a about after again all also am an and any are as at be because been before being both but by can
could d did didn do does doesn doing don during each for from had has have having he her here hers
herself him himself his how i if in into is isn it its itself just ll m me more most my myself no
nor not now of on once only or other our ours ourselves own re s same she should so some such t than
that the their theirs them themselves then there these they this those through to too until ve very
was wasn we were what when where which while who whom whose why will with would you your yours
yourself yourselves
"""

_RUSSIAN = """
а без бы был была были было быть в вам вас во вот все всего вы где да для до его ее ей если есть еще
же за и из или им их к как какая какие какой когда кто ли меня мне мы на нам нас не него нее нет ни
них но ну о об он она они оно от по под почему при про с со так там тебе тебя то тоже только тут ты
у уже чем что чтобы эта эти это этого этой этом этот я
"""

STOP_WORDS = frozenset((_ENGLISH + _RUSSIAN).split())
