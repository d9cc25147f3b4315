"""Documents in each format, and translators that stand in for a model."""

import re

from raymt.inference.documents.formats import translate_document
from raymt.inference.documents.job import Job

TAG = re.compile(r"(</?g\d+>|<x\d+/>|\{x\d+\})")

HTML = """<!DOCTYPE html>
<html lang=en><head><title>A dog &amp; a cat</title>
<style>p > a { content: "dog" }</style><script>if (a < b) say("<b>dog</b>")</script></head>
<body><!-- a dog -->
<h1 id='top'>
  <a name="top"></a>The red dog
</h1>
<nav><a href="/">home</a> | <a href="/x">help</a></nav>
<p title="a dog">The <a href="?a=1&b=2"><em>big</em></a> dog runs <code>ls &lt;dir&gt;</code>
   &copy; today.<br>Caf&eacute; <img src=a.png alt="a dog"/><P>No <span translate="no">end</span>
<pre>a dog
  <b>sleeps</b></pre>
<ul><li class="x notranslate">Acme<li>one <b>cat <i>and</b> two</i></ul>
</body></html>
"""

MARKDOWN = """---
title: a dog
---
# The red dog #

> The *big* dog
> runs `ls *` to [the park](http://a.b/c_d "a dog"), [home] or <http://a.b>.\\
> Then it sleeps.[^1]

- [x] One **cat** &copy; <kbd>Ctrl</kbd> https://a.b/c_d_
  1. two ![a dog](a.png) $x_1$ \\* cats

| a dog | `a\\|b` cat |
|---|--:|
| a dog | a dog |

```sh
a dog
```

<p align="center">a <b>dog</b></p>

Last dog
--------

[home]: http://a.b "a dog"
[^1]: A note.
"""

PO = r"""# A comment
msgid ""
msgstr ""
"Language: de\n"
"Content-Type: text/plain; charset=UTF-8\n"
"Plural-Forms: nplurals=2; plural=n != 1;\n"

#: a.c:1
msgid "Done"
msgstr "Fertig"

#, fuzzy
msgid "Guess"
msgstr "Geraten"

#. A note
#, c-format
msgid "The \"dog\" %s has %d%% left\n"
msgstr ""

#: a.c:2
msgctxt "menu"
msgid "_Open dog"
msgstr ""

#, python-brace-format
msgid "a dog"
msgid_plural "{n} dogs"
msgstr[0] ""
msgstr[1] ""

#, fuzzy
#~ msgid "Gone"
#~ msgstr ""

msgid ""
"\tA long\n"
"line.\n"
"\033[1mAnother\n"
msgstr ""
"""

XLIFF_1 = """<?xml version="1.0" encoding="UTF-8"?>
<xliff version='1.2' xmlns="urn:oasis:names:tc:xliff:document:1.2">
  <file original="ü" source-language="en" datatype="html"><body>
    <!-- a dog -->
    <trans-unit id="1">
      <source>The <g id="1">big</g> dog &amp; <ph id="2">&lt;br&gt;</ph><![CDATA[ <cat>]]></source>
      <note>a dog</note>
      <alt-trans><source>a</source><target>b</target></alt-trans>
    </trans-unit>
    <trans-unit id="2"><source>a <bx id="1"/>red<ex id="1"/> dog</source><target/></trans-unit>
    <group translate="no"><trans-unit id="3"><source>Acme</source></trans-unit></group>
  </body></file>
</xliff>
"""

XLIFF_2 = """<xliff xmlns="urn:oasis:names:tc:xliff:document:2.0" version="2.0" srcLang="en"
       trgLang="de"><file id="f"><unit id="u">
  <segment state="final"><source>Done</source><target>Fertig</target></segment>
  <ignorable><source> </source></ignorable>
  <segment state="initial"><source>The <pc id="1">big</pc> dog <ph id="2"/></source></segment>
</unit></file></xliff>
"""

SRT = """1
00:00:01,000 --> 00:00:02,500 X1:10
{\\an8}The <font color="red">big</font> dog runs to
the park.

2
00:00:03,000 --> 00:00:04,000

3
00:00:05.000 --> 00:00:06.000
- <i>A dog?</i>
- A cat > a dog.
"""

SAMPLES = {
    "html": ("html", HTML),
    "markdown": ("markdown", MARKDOWN),
    "po": ("po", PO),
    "xliff 1": ("xliff", XLIFF_1),
    "xliff 2": ("xliff", XLIFF_2),
    "srt": ("srt", SRT),
}


def copy(line):
    return line


def shout(line):
    """Put a line in capitals, and keep its tags."""
    return "".join(part if TAG.fullmatch(part) else part.upper() for part in TAG.split(line))


def translated(format, document, translate=shout, target="de"):
    job = Job("the file", "en", target, lambda lines: [translate(line) for line in lines])
    return translate_document(document, format, job)
