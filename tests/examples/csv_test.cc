#include <absl/strings/str_cat.h>

#include "examples/series/table.h"
#include "tests/support/scratch.h"
#include "tests/support/values.h"

namespace shardtensor::test {
namespace {

using examples::CsvOptions;

examples::Table table_in(const std::string& text, const CsvOptions& options = {}) {
  const Scratch scratch(World::alone());
  scratch.put("table.csv", text);
  return examples::read_csv(scratch / "table.csv", options);
}

// As "name: value value; ...".
std::string read(const std::string& text, const CsvOptions& options = {}) {
  const examples::Table table = table_in(text, options);
  std::ostringstream out;
  for (size_t column = 0; column < table.names.size(); ++column) {
    out << (column == 0 ? "" : "; ") << table.names[column] << ':';
    for (const double value : table.columns[column]) out << ' ' << value;
  }
  return out.str();
}

std::string in_utf16(const std::string& ascii) {
  std::string wide = "\xff\xfe";
  for (const char letter : ascii) wide += {letter, '\0'};
  return wide;
}

TEST_CASE("one table reads the same however it was saved") {
  // NOLINTBEGIN(bugprone-suspicious-missing-comma)
  const std::vector<std::string> texts = {
      "date,a,b\n2020-01-01,1.5,-2\n2020-01-02,,1234.5\n2020-01-03,3,4",
      "\ufeffa,b\r\n1.5,-2\r\nNA,1234.5\r\n3,4\r\n\r\n",
      "a;b;\r1,5;−2;\r#N/A;1.234,5;\r3;4;\r",
      "a,b\n-,-\n1.5,-2\n#N/A,1234.5\n3,4\n",
      "sep=|\na|b\n1.5|-2\n-|1'234.5\n3|4e0\n",
      "\"when, exactly\",\"a\",b\n\"1 Jan,\n2020\",\"1,5\",-2\n\"\"\"x\"\"\",,\"1 234,5\"\ny,3,4\n",
      "Report of "
      "2020;;\nStation;42;\n\n;;\nday;a;b\n;kg;m\nMon;1.5;-2\n\nTue;null;1234.5\n;;\nWed;3;"
      "4\nTotal;4.5;1236.5\nSource: us;;\n",
      "# made by hand\n  a     b\n  1.5  -2\n  nan  1234.5\n  3\t4\n",
      ",a,b\n0,1.5,-2\n1,,1234.5\n,a,b\n2,3,4\n",
      "\"a\",\"b\"\n\"1\",1.5,-2\n\"2\",NA,1234.5\n\"3\",3,4\n",
      "date, a, b\n2020-01-03, 3, 4\n2020-01-02, , \"1,234.5\"\n2020-01-01, 1.5, -2\n"};
  // NOLINTEND(bugprone-suspicious-missing-comma)
  for (const std::string& text : texts) {
    CAPTURE(text);
    CHECK(read(text) == "a: 1.5 nan 3; b: -2 1234.5 4");
  }
  CHECK(read(in_utf16("time\ta\tb\r\n10\t1,5\t-2\r\n20\t\t1234,5\r\n30\t3\t4\r\n"),
             {.encoding = "UTF-16"}) == "a: 1.5 nan 3; b: -2 1234.5 4");
  CHECK(read("1.5,2\n,\n3,4\n") == "column 1: 1.5 nan 3; column 2: 2 nan 4");
  CHECK(read("Readings\nlevel\n1.5\nNA\n3\n") == "level: 1.5 nan 3");
  CHECK(read(",0,1\n0,5,6\n1,7,8\n") == "0: 5 7; 1: 6 8");
  CHECK(read("level\n1\n2\n\n4\n") == "level: 1 2 nan 4");
  CHECK(read("day,a\n2020-01,1\n2020-02,2\n2020-03,\n") == "a: 1 2 nan");
  CHECK(read("a,b\n1.234,5\n") == "a: 1.234; b: 5");
  CHECK(read("T,p\n5,6\n4,8\n") == "T: 5 4; p: 6 8");
  CHECK(read("id,a,b\n7,1,2\n9,3,4\n", {.columns = {"b", "1"}}) == "b: 2 4; id: 7 9");
}

TEST_CASE("a stray quote swallows no row") {
  for (const char* label : {"5\" pipe", "\"5\" pipe", "\"pipe", "\"", "\"two\n\n# lines\""}) {
    CAPTURE(label);
    CHECK(read(absl::StrCat("part,a\n", label, ",1\nnut,2\n\"bolt\",3\n")) == "a: 1 2 3");
    CHECK(read(absl::StrCat("part,a\n\"nut\",1\nbolt,2\n", label, ",3\n")) == "a: 1 2 3");
  }
  CHECK(read("part;a\n5\" pipe;\"1,5\"\nnut;2\n") == "a: 1.5 2");
  CHECK(read(" \"wind speed\"  b \n 1 \t2\n 3  \"\"\n") == "wind speed: 1 3; b: 2 nan");
  EXPECT_ERROR(read("part,a\n\"two\nlines\",1\nnut,2\nbolt,\"3\nwasher,4\n"), "line 5");
}

TEST_CASE("an encoding is needed only if it does not extend ASCII, and a wrong one is an error") {
  const std::string windows = "\xb0\x43,b\n1,2\n";
  CHECK(read(windows) == "\xb0\x43: 1; b: 2");
  CHECK(read(windows, {.encoding = "WINDOWS-1252"}) == "°C: 1; b: 2");
  EXPECT_ERROR(read(in_utf16("a,b\n1,2\n")), "--encoding UTF-16");
  EXPECT_ERROR(read("a,b\n1,\x96\x32\n", {.encoding = "UTF-8"}), "line 2", "--encoding");
  EXPECT_ERROR(read(windows, {.encoding = "Klingon"}), "Klingon", "iconv --list");
}

TEST_CASE("rows are taken from the oldest, however their dates are written") {
  const std::vector<std::array<std::string, 3>> clocks = {
      {"12/30/2024", "12/31/2024", "1/1/2025"},
      {"30.12.2024", "31.12.2024", "01.01.2025"},
      {"01/02/2024", "01/03/2024", "01/04/2024"},
      {"12/30/99", "12/31/99", "01/01/00"},
      {"2024-9-9", "2024-9-10", "2024-10-1"},
      {"30-Nov-24", "1-Dec-24", "2-Dec-24"},
      {"\"Dec 31, 2024\"", "\"Wednesday, January 1st, 2025\"", "\"Feb 1, 2025\""},
      {"Nov 2024", "Dec 2024", "Jan 2025"},
      {"Q3 2024", "Q4 2024", "Q1 2025"},
      {"12/31/2024 12:30 AM", "12/31/2024 11:00 AM", "12/31/2024 1:00 PM"},
      {"2024-12-31T09:00:00.25+01:00", "2024-12-31T09:00:00.5+01:00", "2024-12-31T10:00:00Z"},
      {"Tue Dec 31 23:00:00 2024", "Wed Jan  1 00:00:00 2025", "Wed Jan  1 01:00:00 2025"},
      {"12/29/2024", "", "12/31/2024"},
      {"9:59", "10:00", "10:01"},
      {"20241230", "20241231", "20250101"},
      {"1735603200", "1735689600", "1735776000"}};
  for (const auto& [old, middle, young] : clocks) {
    CAPTURE(old);
    CHECK(read(absl::StrCat("date,a\n", old, ",1\n", middle, ",2\n", young, ",3\n")) == "a: 1 2 3");
    CHECK(read(absl::StrCat("date,a\n", young, ",3\n", middle, ",2\n", old, ",1\n")) == "a: 1 2 3");
    CHECK(read(absl::StrCat("a,Date\n3,", young, "\n2,", middle, "\n1,", old)) == "a: 1 2 3");
  }
  CHECK(read("day,time,a\n12/31/2024,11:00,2\n12/31/2024,10:00,1\n") == "a: 1 2");
  CHECK(read("year,month,a\n2025,1,3\n2024,12,2\n2024,11,1\n") == "a: 1 2 3");
  CHECK(read("run,a\nrun 3-1,1\nrun 2-1,2\n") == "a: 1 2");

  // The clocks are put back by an hour.
  std::string text = "when,a\n";
  for (int row = 11; row >= 0; --row) {
    const int minutes = 20 * row - (row >= 6 ? 60 : 0);
    absl::StrAppend(&text, "11/03/2024 ", minutes / 60, ":", minutes % 60, ",", row, "\n");
  }
  CHECK(read(text) == "a: 0 1 2 3 4 5 6 7 8 9 10 11");
}

TEST_CASE("dates that are ambiguous or in no order are an error") {
  EXPECT_ERROR(read("date,a\n02/01/2024,1\n01/02/2024,2\n"), "line 2", "02/01/2024", "ambiguous");
  EXPECT_ERROR(read("date,a\n01/15/2023,1\n01/15/2024,3\n07/15/2023,2\n07/15/2024,4\n"), "line 4",
               "sort the rows");
}

TEST_CASE("a file that is wrong or could be read in two ways names its cause") {
  EXPECT_ERROR(read("a;b\n1.234;5\n2.500;6\n"), "line 2", "1.234", "--decimal");
  CHECK(read("a;b\n1.234;5\n2.500;6\n", {.decimal = ','}) == "a: 1234 2500; b: 5 6");
  EXPECT_ERROR(read("a\n1,5\n2,25\n3\n"), "line 2", "one number or two");
  CHECK(read("a\n1,5\n2,25\n3\n", {.decimal = ','}) == "a: 1.5 2.25 3");
  EXPECT_ERROR(read("a;b\n1.5;5\n2,5;6\n"), "mixes decimal marks", "line 2", "line 3");
  EXPECT_ERROR(read("a,b\n1,2\n3,4\n5,x\x1b\n6,7\n"), "line 4", "\"x\\033\" under \"b\"");
  EXPECT_ERROR(read("a,b\n1,2\n3,4\n5,inf\n"), "line 4", "finite");
  EXPECT_ERROR(read("a,b\n1,2\n#DIV/0!,4\n5,6\n"), "line 3");
  EXPECT_ERROR(read("a,b\n\"3,327\",5\n"), "3,327", "--decimal");
  EXPECT_ERROR(read("a,b,c\n1,2,3\n4,5,6\n7,8"), "line 4 has 2 cells");
  EXPECT_ERROR(read("a,b\n1,2\n", {.columns = {"c"}}), "no column \"c\"");
  EXPECT_ERROR(read("a,b\n"), "no column of numbers");
  EXPECT_ERROR(read(""), "no column of numbers");
  EXPECT_ERROR(read(std::string("PK\3\4\0", 5)), "not text");
}

}  // namespace
}  // namespace shardtensor::test
