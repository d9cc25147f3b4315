pět šest devět
jedna dva čtyři šest devět
jedna dva pět osm deset jedenáct
dva tři šest sedm dvanáct
čtyři pět šest sedm osm devět
dva čtyři sedm dvanáct
jedna tři pět osm devět deset
jedna dva tři čtyři šest sedm
pět osm devět deset dvanáct
tři čtyři pět osm jedenáct
jedna dva dvanáct
jedna dva šest osm deset
jedna dva sedm devět
dva tři čtyři pět devět
jedna dva tři deset dvanáct
dva tři sedm osm deset jedenáct
sedm osm deset dvanáct
tři pět šest sedm devět dvanáct
dva čtyři pět deset
pět sedm osm deset dvanáct
jedna čtyři pět šest sedm devět
dva čtyři pět šest devět deset
dva tři šest devět dvanáct
osm deset jedenáct
jedna sedm deset jedenáct
dva pět osm devět jedenáct
tři čtyři šest devět jedenáct
jedna čtyři pět šest devět dvanáct
jedna tři pět osm deset
tři čtyři sedm osm
čtyři šest sedm osm deset dvanáct
pět sedm devět deset
tři pět sedm devět deset dvanáct
čtyři šest devět deset dvanáct
dva pět šest deset jedenáct
jedna dva deset dvanáct
dva čtyři pět osm devět deset
jedna sedm devět deset jedenáct
tři devět deset dvanáct
dva čtyři deset jedenáct
pět osm devět dvanáct
dva tři devět deset jedenáct dvanáct
jedna dva pět osm dvanáct
jedna dva tři osm devět
jedna osm dvanáct
šest devět deset dvanáct
dva tři čtyři šest devět dvanáct
jedna čtyři sedm jedenáct dvanáct
pět sedm osm
čtyři šest sedm dvanáct
dva tři čtyři deset dvanáct
dva pět sedm deset
jedna dva šest jedenáct dvanáct
jedna tři osm deset jedenáct
dva šest sedm osm jedenáct
pět šest osm deset jedenáct
tři sedm osm dvanáct
jedna osm devět dvanáct
jedna dva šest sedm devět jedenáct
čtyři pět devět
pět sedm devět deset dvanáct
jedna tři osm devět deset
dva čtyři sedm devět jedenáct dvanáct
čtyři sedm deset jedenáct dvanáct
jedna tři čtyři sedm jedenáct
jedna pět sedm osm devět
tři pět šest osm devět deset
čtyři šest sedm devět jedenáct
jedna tři čtyři devět
dva čtyři osm deset jedenáct
jedna dva tři pět jedenáct
jedna pět devět deset
tři čtyři pět šest osm dvanáct
jedna dva tři šest deset
jedna sedm osm devět deset
jedna tři šest sedm devět jedenáct
tři šest osm devět deset
jedna dva čtyři osm devět
jedna tři šest osm deset jedenáct
jedna čtyři osm devět
dva tři pět devět dvanáct
jedna šest osm devět
pět osm devět jedenáct
dva pět osm devět deset
jedna dva šest sedm devět dvanáct
tři čtyři sedm osm jedenáct
tři čtyři pět devět jedenáct
dva tři pět sedm osm devět
tři šest devět deset dvanáct
dva sedm jedenáct
dva tři šest deset jedenáct
tři pět sedm osm devět jedenáct
jedna dva sedm devět jedenáct dvanáct
jedna šest sedm osm devět deset
jedna dva pět šest osm dvanáct
jedna dva čtyři osm jedenáct dvanáct
jedna tři čtyři šest deset
dva tři šest osm devět dvanáct
jedna dva sedm deset jedenáct dvanáct
tři čtyři pět šest deset dvanáct
dva pět sedm dvanáct
dva čtyři šest osm jedenáct dvanáct
tři čtyři pět deset
jedna dva tři sedm devět deset
jedna dva pět osm devět deset
dva tři čtyři osm devět
sedm osm deset
tři pět šest
dva tři čtyři pět šest osm
čtyři sedm jedenáct
jedna čtyři pět osm dvanáct
čtyři osm deset
tři čtyři šest devět
jedna šest dvanáct
sedm deset jedenáct dvanáct
pět jedenáct dvanáct
jedna tři pět osm dvanáct
dva čtyři pět devět
dva tři pět osm devět
tři šest devět
jedna dva čtyři šest osm
jedna dva tři šest osm
jedna dva tři čtyři šest jedenáct
tři šest osm jedenáct dvanáct
jedna dva tři čtyři sedm jedenáct
čtyři pět šest sedm jedenáct dvanáct
dva tři pět šest osm dvanáct
jedna dva sedm devět deset jedenáct
tři pět jedenáct dvanáct
čtyři devět jedenáct dvanáct
jedna šest sedm devět
dva tři šest osm jedenáct dvanáct
dva tři pět sedm osm
jedna tři osm jedenáct dvanáct
pět šest sedm devět deset jedenáct
dva sedm osm
tři čtyři pět osm devět
dva šest sedm devět deset
jedna dva čtyři devět jedenáct dvanáct
čtyři pět sedm osm jedenáct
tři šest osm devět
tři čtyři šest deset jedenáct dvanáct
jedna dva čtyři deset dvanáct
jedna šest osm jedenáct dvanáct
šest sedm devět jedenáct dvanáct
tři osm deset jedenáct
jedna šest sedm dvanáct
jedna pět šest
tři čtyři šest sedm osm devět
jedna tři čtyři jedenáct
jedna dva tři sedm osm dvanáct
dva sedm deset jedenáct dvanáct
tři čtyři sedm devět dvanáct
dva tři pět šest devět dvanáct
dva pět jedenáct dvanáct
šest sedm osm devět deset jedenáct
čtyři pět sedm
jedna dva čtyři pět šest sedm
tři čtyři šest osm devět deset
jedna čtyři pět sedm osm dvanáct
dva čtyři pět
tři čtyři sedm osm deset dvanáct
čtyři šest osm deset jedenáct dvanáct
jedna tři osm devět
dva pět devět dvanáct
dva šest sedm osm
šest sedm osm jedenáct dvanáct
tři pět šest jedenáct
dva tři pět
čtyři pět osm deset jedenáct
jedna šest deset
pět šest sedm osm devět jedenáct
jedna tři pět sedm devět deset
jedna šest osm deset
tři čtyři pět deset dvanáct
tři šest osm jedenáct
tři čtyři sedm osm jedenáct dvanáct
jedna čtyři pět šest sedm osm
tři sedm dvanáct
jedna tři pět osm devět dvanáct
čtyři šest jedenáct dvanáct
pět šest sedm devět deset dvanáct
dva tři sedm osm dvanáct
jedna tři sedm devět
jedna dva pět šest osm
dva pět šest osm deset jedenáct
pět sedm deset jedenáct
dva tři čtyři pět devět dvanáct
dva tři osm deset jedenáct dvanáct
dva tři deset
jedna dva čtyři šest sedm osm
pět osm devět deset jedenáct dvanáct
jedna dva pět deset jedenáct
jedna dva devět jedenáct
čtyři pět šest osm devět
jedna pět šest devět jedenáct dvanáct
jedna tři čtyři pět šest dvanáct
jedna dva tři jedenáct
dva čtyři šest sedm devět jedenáct
jedna pět šest sedm devět
jedna tři pět sedm deset jedenáct
dva čtyři osm deset
sedm deset dvanáct
tři čtyři pět šest osm jedenáct
dva tři čtyři šest osm dvanáct
tři devět dvanáct
dva čtyři sedm devět deset dvanáct
dva tři pět šest sedm osm
dva tři čtyři šest sedm jedenáct
pět osm dvanáct
jedna pět šest sedm devět dvanáct
dva tři pět devět deset
jedna sedm osm deset
dva tři sedm deset
dva tři sedm devět
jedna pět osm jedenáct dvanáct
jedna čtyři sedm deset jedenáct
jedna šest sedm osm deset
tři šest sedm devět
dva tři čtyři pět sedm osm
jedna tři pět sedm osm
pět šest devět deset
jedna dva tři sedm osm devět
jedna jedenáct dvanáct
dva devět dvanáct
dva osm devět dvanáct
jedna tři devět deset dvanáct
čtyři pět devět dvanáct
tři čtyři dvanáct
šest osm devět jedenáct
jedna dva tři čtyři šest osm
jedna šest osm devět deset
jedna pět sedm deset jedenáct dvanáct
čtyři pět sedm deset jedenáct dvanáct
tři pět šest sedm osm devět
dva čtyři pět sedm devět
jedna čtyři pět šest osm deset
dva tři čtyři šest
jedna dva šest devět dvanáct
jedna dva čtyři jedenáct
dva tři šest osm deset
dva tři čtyři
jedna dva tři čtyři sedm devět
dva čtyři šest dvanáct
čtyři šest sedm devět dvanáct
dva čtyři pět šest deset
dva čtyři šest devět deset
dva šest sedm osm dvanáct
čtyři pět sedm osm devět dvanáct
jedna dva tři pět osm
tři pět šest osm jedenáct
jedna tři pět jedenáct
dva tři čtyři sedm jedenáct dvanáct
dva šest deset
dva tři čtyři pět devět deset
jedna tři čtyři
jedna tři pět sedm devět dvanáct
dva pět deset jedenáct
jedna tři pět šest deset
dva šest osm dvanáct
dva tři čtyři šest jedenáct dvanáct
čtyři sedm osm jedenáct
jedna čtyři pět sedm deset jedenáct
čtyři pět šest devět dvanáct
jedna dva osm
čtyři pět šest osm dvanáct
dva tři čtyři pět deset
pět šest osm deset
dva čtyři pět sedm dvanáct
tři šest sedm devět deset dvanáct
dva sedm osm deset dvanáct
dva sedm deset dvanáct
pět sedm jedenáct dvanáct
dva tři čtyři šest osm jedenáct
tři pět šest devět deset jedenáct
jedna čtyři dvanáct
dva tři osm deset jedenáct
tři čtyři šest sedm deset jedenáct
jedna tři jedenáct
tři čtyři šest osm deset
dva čtyři šest sedm deset dvanáct
deset jedenáct dvanáct
jedna čtyři pět deset jedenáct
tři pět osm devět dvanáct
tři čtyři šest sedm osm deset
pět šest deset
jedna tři sedm osm devět deset
jedna čtyři pět sedm deset
čtyři šest sedm osm jedenáct dvanáct
dva tři pět sedm deset jedenáct
jedna čtyři šest sedm deset jedenáct
tři čtyři osm jedenáct dvanáct
jedna šest jedenáct dvanáct
jedna tři pět sedm dvanáct
jedna dva šest sedm jedenáct dvanáct
tři čtyři pět jedenáct dvanáct
jedna dva čtyři pět šest jedenáct
jedna pět jedenáct
jedna sedm osm devět dvanáct
jedna čtyři devět deset jedenáct dvanáct
tři pět šest devět deset dvanáct
dva tři čtyři devět
jedna dva čtyři pět osm dvanáct
jedna čtyři šest osm deset
jedna čtyři devět deset jedenáct
dva tři sedm devět jedenáct dvanáct
jedna pět sedm deset
dva tři čtyři osm dvanáct
jedna tři šest sedm jedenáct
jedna tři sedm jedenáct
jedna dva pět sedm jedenáct
tři čtyři šest deset
tři čtyři pět osm devět dvanáct
čtyři sedm osm deset jedenáct
dva tři pět osm deset
dva tři šest sedm devět
jedna pět devět deset jedenáct
dva osm dvanáct
dva tři šest deset
tři čtyři pět osm
jedna čtyři šest osm dvanáct
čtyři šest osm deset
jedna dva devět
jedna pět šest sedm osm deset
dva tři pět osm devět dvanáct
jedna tři deset jedenáct dvanáct
pět sedm osm deset jedenáct
šest sedm osm jedenáct
jedna dva tři čtyři devět deset
tři čtyři šest osm dvanáct
dva šest osm
jedna čtyři deset
pět osm devět deset
dva tři pět osm dvanáct
šest sedm jedenáct dvanáct
tři pět šest sedm osm jedenáct
pět šest sedm deset
dva čtyři šest sedm
dva pět devět jedenáct dvanáct
jedna dva pět osm devět jedenáct
pět šest sedm jedenáct
jedna čtyři pět osm devět dvanáct
jedna dva čtyři sedm osm
šest osm jedenáct dvanáct
tři sedm osm deset
jedna devět dvanáct
dva čtyři devět
jedna čtyři pět deset jedenáct dvanáct
čtyři šest sedm
čtyři pět šest devět
jedna tři čtyři šest deset dvanáct
dva šest jedenáct
jedna pět šest osm dvanáct
tři pět šest sedm osm
jedna tři čtyři pět
jedna dva tři pět šest sedm
jedna šest deset jedenáct dvanáct
jedna dva šest osm
tři osm dvanáct
dva čtyři pět šest deset jedenáct
jedna tři devět jedenáct
dva čtyři šest sedm deset
jedna dva pět devět deset dvanáct
jedna dva čtyři jedenáct dvanáct
tři sedm osm devět
dva čtyři pět sedm deset dvanáct
jedna pět šest deset
jedna pět osm
dva pět osm deset jedenáct dvanáct
jedna čtyři pět devět jedenáct dvanáct
jedna tři čtyři pět deset
dva sedm osm devět
jedna dva čtyři pět jedenáct dvanáct
jedna dva sedm osm devět jedenáct
dva čtyři sedm osm jedenáct dvanáct
jedna tři pět šest jedenáct
dva tři osm devět dvanáct
jedna pět šest jedenáct
dva pět devět
jedna osm deset dvanáct
tři čtyři šest osm deset dvanáct
jedna tři sedm devět deset dvanáct
jedna tři sedm
tři čtyři šest jedenáct
jedna čtyři sedm dvanáct
tři sedm osm devět jedenáct
jedna dva tři sedm osm deset
šest sedm osm
jedna pět sedm osm jedenáct
tři čtyři šest dvanáct
čtyři pět devět deset jedenáct
jedna dva šest sedm deset
jedna dva tři čtyři pět šest
jedna čtyři šest osm devět
čtyři pět sedm dvanáct
čtyři pět osm
dva tři čtyři sedm devět jedenáct
dva pět šest devět dvanáct
jedna dva tři čtyři osm deset
jedna tři pět osm
